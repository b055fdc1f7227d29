/* Where prefill attention finds its rows, keys and values. */
#pragma once

#include "backend/cuda/attention/outputs.cuh"
#include "backend/cuda/attention/spans.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int THREADS = GROUP_THREADS; /* that load a tile together */
constexpr int MAX_SEGMENTS = 88;       /* They travel as kernel parameters, which have 4 KB. */
constexpr int CARRY_STATS = 8;         /* a (peak, mass) for each of a row's four lanes */

/* A chunk, and those of its keys that one launch covers. */
struct segment {
    prompt_chunk chunk;
    int first_key, end_key; /* Under GQA, from the first page that the chunk may read. */
    int first_tile;         /* among the launch's tiles of rows, which count once a span if they are spread */
    int first_slot;         /* among the rows of `expanded` */
};

struct prefill_params {
    /* For the copy engine, eight rows at a time, if `has_maps`. Under MLA, keys end in the rotary panel. */
    CUtensorMap key_map, value_map, rope_map;
    bool has_maps;
    attention_op op;
    int heads_per_kv, first_kv_head, n_kv_heads; /* Under MLA, each head counts as a KV head. */
    quick_divisor by_heads, by_kv_heads;
    int nope_dim, expanded_width;
    int cache_stride; /* of the rows that `cached_rows` finds, in BF16 items */
    int rope_at;      /* MLA's rotary channels in those */
    bf16 *expanded;   /* MLA: [slots, n_kv_heads, nope | v]; FP8 GQA: [slots, K heads | V heads] */
    float *carry;     /* [n_rows, n_kv_heads, stats | v] */
    span_slots spans;
    bool has_spans; /* beyond the first */
    bool spreads;   /* a tile's spans over blocks */
    int n_segments, n_tiles;
    segment segments[MAX_SEGMENTS];
    uint16_t first_spread[MAX_SEGMENTS]; /* each segment's first slot of `spans` */
};

static_assert(sizeof(prefill_params) + sizeof(int) <= 4096);

/* The last segment whose field START is at most `index`. */
template <int segment::*START> DEVICE const segment &find_segment(const prefill_params &p, int index)
{
    int low = 0;
    for (int high = p.n_segments; high - low > 1;) {
        int middle = (low + high) / 2;
        if (p.segments[middle].*START <= index)
            low = middle;
        else
            high = middle;
    }
    return p.segments[low];
}

/* A tile of one chunk's (token, head) rows, for one KV head. It is a job as in attention_pipeline.cuh. */
template <typename Shape> struct prefill_job {
    static constexpr int RUN_KEYS = MIN(Shape::KEYS, PAGE_TOKENS); /* of a tile, that lie in one page */

    const prefill_params &p;
    const segment &s;
    int kv_index;  /* among the launch's KV heads */
    int first_row; /* among the chunk's (token, head) rows */
    int first_key, end_key, length;
    uint32_t lap_and_slot; /* of span_relay, in one register */

    DEVICE int without_laps(int index)
    {
        return Shape::HAS_SPANS ? index & (LAP_STEP - 1) : index;
    }

    /* A segment's last tile has the most keys, so it comes first. */
    __device__ prefill_job(const prefill_params &params, int index)
        : p(params), s(find_segment<&segment::first_tile>(p, p.by_kv_heads.quotient(without_laps(index))))
    {
        int lap = -(index >> LAP_BITS), slot = blockIdx.x;
        index = without_laps(index);
        int n_tiles = (s.chunk.n_rows * heads_per_kv() - 1) / Shape::ROWS + 1;
        int tile = p.by_kv_heads.quotient(index);
        kv_index = index - tile * p.n_kv_heads;
        tile -= s.first_tile;
        if (Shape::HAS_SPANS && p.spreads) {
            lap = (unsigned)tile / n_tiles;
            tile -= lap * n_tiles;
            slot = p.first_spread[&s - p.segments] + tile * p.n_kv_heads + kv_index;
        }
        first_row = (n_tiles - 1 - tile) * Shape::ROWS;
        length = s.chunk.first_position + min(token_of(Shape::ROWS - 1) + 1, s.chunk.n_rows);
        first_key = Shape::LATENT ? s.first_key : window_start(window(), last_key(0)) & -Shape::KEYS;
        end_key = min(length, s.end_key); /* There are none if an earlier round finished these rows. */
        if (Shape::HAS_SPANS) {
            /* Spread tiles all take their segment's spans, and see a hidden key in those beyond their own. */
            first_key = (((p.spreads ? s.end_key : length) - 1) & -SPAN_KEYS) - lap * SPAN_KEYS;
            end_key = min(max(length, first_key + 1), first_key + SPAN_KEYS);
        }
        lap_and_slot = lap << 16 | slot;
    }

    __device__ span_relay relay() const
    {
        return {p.spans, (int)(lap_and_slot & 0xffff), (int)(lap_and_slot >> 16), end_key > SPAN_KEYS,
                p.spreads};
    }

    __device__ bool keeps_block() const
    {
        return relay().goes_on && !p.spreads;
    }

    __device__ float scale() const
    {
        return p.op.scale * LOG2_E;
    }

    __device__ int last_key(int row) const
    {
        return s.chunk.first_position + token_of(row);
    }

    __device__ int window() const
    {
        return Shape::LATENT ? 0 : p.op.window;
    }

    __device__ float sink_mass(int row, float peak) const
    {
        return !Shape::LATENT && p.op.sinks ? key_weight(p.op.sinks[head_of(row)], LOG2_E, peak) : 0;
    }

    /* Of the values. Where a block has only some of them, the grid's second dimension says which. */
    __device__ int first_column() const
    {
        return Shape::COLUMN_PASSES > 1 ? blockIdx.y * Shape::V : 0;
    }

    __device__ int heads_per_kv() const
    {
        return Shape::LATENT ? 1 : p.heads_per_kv;
    }

    /* Within the chunk; it may lie past the end. */
    __device__ int token_of(int row) const
    {
        return Shape::LATENT ? first_row + row : p.by_heads.quotient(first_row + row);
    }

    __device__ int head_of(int row) const
    {
        return (p.first_kv_head + kv_index - token_of(row)) * heads_per_kv() + first_row + row;
    }

    __device__ bool has(int row) const
    {
        return token_of(row) < s.chunk.n_rows;
    }

    __device__ size_t batch_row(int row) const
    {
        return s.chunk.first_row + token_of(row);
    }

    __device__ const bf16 *expanded_rows(int key) const
    {
        return p.expanded + (size_t)(s.first_slot + key - s.first_key) * p.expanded_width +
               kv_index * (p.nope_dim + p.op.v_dim);
    }

    __device__ __forceinline__ void load_queries(shared_tile<Shape::QK> to) const
    {
        to.template fill<Shape::ROWS, THREADS>([&](int row, int column) {
            return tile_source{p.op.q + batch_row(row) * p.op.q_stride + head_of(row) * p.op.qk_dim + column,
                               has(row) && column < p.op.qk_dim};
        });
    }

    /* How many rows from `key` on may be read, in its page. A tile may start a page before the segment. */
    __device__ int rows_from(int key) const
    {
        return !Shape::LATENT && key < s.first_key ? 0 : end_key - key;
    }

    /* The row of `key`. Where there are no `rows_from` it, any will do. */
    __device__ const bf16 *cached_rows(int key) const
    {
        if (!Shape::LATENT && p.expanded)
            return p.expanded + (size_t)(s.first_slot + max(key - s.first_key, 0)) * p.expanded_width;
        int page =
            p.op.kv.pages[s.chunk.table + (unsigned)min(max(key, s.first_key), end_key - 1) / PAGE_TOKENS];
        return page_rows(p.op.kv, p.cache_stride, page, Shape::KEYS < PAGE_TOKENS ? key : 0);
    }

    __device__ __forceinline__ void load_key_page(shared_tile<Shape::QK> to, int key) const
    {
        const attention_op &op = p.op;
        const bf16 *cached =
            cached_rows(key) + (Shape::LATENT ? p.rope_at - p.nope_dim : kv_index * op.qk_dim);
        const bf16 *expanded = expanded_rows(key);
        to.template fill_columns<RUN_KEYS, THREADS>([&](int column) {
            bool is_expanded = Shape::LATENT && column < p.nope_dim;
            return column_source{(is_expanded ? expanded : cached) + column,
                                 is_expanded ? p.expanded_width : p.cache_stride,
                                 column < op.qk_dim ? rows_from(key) : 0};
        });
    }

    __device__ __forceinline__ void load_value_page(shared_tile<Shape::V> to, int key) const
    {
        const attention_op &op = p.op;
        const bf16 *values = Shape::LATENT ? expanded_rows(key) + p.nope_dim
                                           : cached_rows(key) + (p.n_kv_heads + kv_index) * op.v_dim;
        int stride = Shape::LATENT ? p.expanded_width : p.cache_stride;
        to.template fill_columns<RUN_KEYS, THREADS>([&](int column) {
            column += first_column();
            return column_source{values + column, stride, column < op.v_dim ? rows_from(key) : 0};
        });
    }

    template <typename Visit> DEVICE void each_page(Visit visit)
    {
        unrolled<Shape::KEYS / RUN_KEYS>([&](int page) { visit(page * PAGE_TOKENS); });
    }

    __device__ __forceinline__ void load_keys(shared_tile<Shape::QK> to, int key) const
    {
        each_page([&](int row) { load_key_page(to.from_row(row), key + row); });
    }

    __device__ __forceinline__ void load_values(shared_tile<Shape::V> to, int key) const
    {
        each_page([&](int row) { load_value_page(to.from_row(row), key + row); });
    }

    /* The copy engine makes no zeros, so it takes only tiles whose rows have all been written. */
    __device__ bool is_whole(int key) const
    {
        return p.has_maps && key + Shape::KEYS <= s.end_key && (Shape::LATENT || key >= s.first_key);
    }

    /* Each warp that loads has a quarter of a tile. */
    static constexpr int WARP_KEYS = Shape::KEYS / (THREADS / WARP);

    /* The first of this warp's rows of a tile, as `cached_rows` finds them. */
    __device__ int place_of(int key) const
    {
        key = min(max(key + warp_index() * WARP_KEYS, s.first_key), s.end_key - 1);
        if (!Shape::LATENT && p.expanded)
            return s.first_slot + key - s.first_key;
        return p.op.kv.pages[s.chunk.table + (unsigned)key / PAGE_TOKENS] * PAGE_TOKENS +
               (unsigned)key % PAGE_TOKENS;
    }

    template <bool VALUES>
    __device__ __forceinline__ void copy_whole(arrival &filled, char *to, int key, int place) const
    {
        using tile = shared_tile<VALUES ? Shape::V : Shape::QK>;
        int first = warp_index() * WARP_KEYS, row = place = agreed(place);
        int column = (VALUES * p.n_kv_heads + kv_index) * Shape::V;
        if constexpr (Shape::LATENT) {
            row = s.first_slot + key - s.first_key + first;
            column = kv_index * (p.nope_dim + Shape::V) + VALUES * p.nope_dim;
        }
        if (threadIdx.x % WARP != 0)
            return filled.arrive();
        filled.expect(WARP_KEYS * tile::ROW_BYTES);
        unrolled<WARP_KEYS / 8>([&](int i) {
            filled.copy_panels<false>(to + tile::offset(first + 8 * i, 0), VALUES ? p.value_map : p.key_map,
                                      row + 8 * i, column / LINE_ITEMS);
            if constexpr (Shape::LATENT && !VALUES)
                filled.copy_panels<false>(to + tile::offset(first + 8 * i, Shape::QK - LINE_ITEMS),
                                          p.rope_map, place + 8 * i, 0);
        });
    }

    __device__ bool resumes() const
    {
        return Shape::LATENT && first_key > 0;
    }

    __device__ bool pauses() const
    {
        return Shape::LATENT && end_key < length;
    }

    /* Loads or stores this lane's part of a row's state. `sums(piece)` points to two of its sums. */
    template <bool STORES, typename Sums>
    __device__ __forceinline__ void carry(int row, float &peak, float &mass, Sums sums) const
    {
        if (!has(row))
            return;
        float *state = p.carry + (batch_row(row) * p.n_kv_heads + kv_index) * (CARRY_STATS + p.op.v_dim);
        auto move = [&](int at, float &x, float &y) {
            float2 &kept = *reinterpret_cast<float2 *>(state + at + lane_column());
            if (STORES)
                kept = {x, y};
            else
                x = kept.x, y = kept.y;
        };
        move(0, peak, mass);
        unrolled<Shape::V / 8>([&](int piece) {
            if (piece * 8 < p.op.v_dim)
                move(CARRY_STATS + piece * 8, sums(piece)[0], sums(piece)[1]);
        });
    }

    /* Rows that are four apart. */
    template <int LINES> __device__ __forceinline__ void store(int first, output_lines<4, LINES> &lines) const
    {
        output_place places[4];
        unrolled<4>([&](int i) {
            int row = first + 4 * i;
            places[i] = {has(row), (int)batch_row(row), head_of(row)};
        });
        lines.column += first_column();
        store_heads(p.op, places, lines);
    }
};
