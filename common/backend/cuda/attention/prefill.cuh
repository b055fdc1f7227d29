/* Where prefill attention finds its rows, keys and values. */
#pragma once

#include "backend/cuda/attention/fp8.cuh"

constexpr int THREADS = GROUP_THREADS; /* that load a tile together */
constexpr int MAX_SEGMENTS = 96;       /* They travel as kernel parameters, which have 4 KB. */
constexpr int CARRY_STATS = 8;         /* a (peak, mass) for each of a row's four lanes */

/* A chunk, and those of its keys that one launch covers. */
struct segment {
    prompt_chunk chunk;
    int first_key, end_key;
    int first_tile; /* among the launch's tiles of rows */
    int first_slot; /* among the rows of `expanded` */
};

struct prefill_params {
    attention_op op;
    int heads_per_kv, first_kv_head, n_kv_heads; /* Under MLA, each head counts as a KV head. */
    int nope_dim, expanded_width;
    int cache_stride; /* a cache row's size in BF16 items; in either type, MLA's rotary channels end it */
    const bf16 *expand_weights; /* [expanded_width, rank] */
    bf16 *expanded;             /* [slots, n_kv_heads, nope | v] */
    float *carry;               /* [n_rows, n_kv_heads, stats | v] */
    int n_segments, n_tiles;
    segment segments[MAX_SEGMENTS];
};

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
    using coded = coded_part<PAGE_TOKENS, Shape::V, THREADS>;

    const prefill_params &p;
    const segment &s;
    int kv_index;  /* among the launch's KV heads */
    int first_row; /* among the chunk's (token, head) rows */
    int first_key, end_key, length;

    /* A segment's last tile has the most keys, so it comes first. */
    __device__ prefill_job(const prefill_params &params, int index)
        : p(params), s(find_segment<&segment::first_tile>(p, index / p.n_kv_heads))
    {
        int last_tile = s.first_tile + (s.chunk.n_rows * heads_per_kv() - 1) / Shape::ROWS;
        kv_index = index % p.n_kv_heads;
        first_row = (last_tile - index / p.n_kv_heads) * Shape::ROWS;
        length = s.chunk.first_position + min(token_of(Shape::ROWS - 1) + 1, s.chunk.n_rows);
        first_key = s.first_key;
        end_key = min(length, s.end_key); /* There are none if an earlier round finished these rows. */
    }

    __device__ float scale() const
    {
        return p.op.scale * LOG2_E;
    }

    __device__ int last_key(int row) const
    {
        return s.chunk.first_position + token_of(row);
    }

    __device__ int heads_per_kv() const
    {
        return Shape::LATENT ? 1 : p.heads_per_kv;
    }

    /* Within the chunk; it may lie past the end. */
    __device__ int token_of(int row) const
    {
        return (unsigned)(first_row + row) / heads_per_kv();
    }

    __device__ int head_of(int row) const
    {
        return (p.first_kv_head + kv_index) * heads_per_kv() + (unsigned)(first_row + row) % heads_per_kv();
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

    /* The page of `key`. Past the end any will do, since nothing is read from it. */
    __device__ const bf16 *cached_rows(int key) const
    {
        int page = p.op.kv.pages[s.chunk.table + (unsigned)min(key, end_key - 1) / PAGE_TOKENS];
        return page_rows(p.op.kv, p.cache_stride, page, 0);
    }

    /* `head` counts the heads of K, then those of V. */
    __device__ __forceinline__ void load_coded(shared_tile<Shape::V> to, int head, int key) const
    {
        coded::fill(to, 0, p.op.kv.fp8, coded_columns::head(p.op.kv.fp8, head), cached_rows(key),
                    end_key - key);
    }

    __device__ __forceinline__ void load_key_page(shared_tile<Shape::QK> to, int key) const
    {
        if constexpr (Shape::FP8)
            return load_coded(to, kv_index, key);
        const attention_op &op = p.op;
        int row_end = p.cache_stride - op.kv.gap_bytes / (int)sizeof(bf16);
        const bf16 *cached = cached_rows(key) + (Shape::LATENT ? row_end - op.qk_dim : kv_index * op.qk_dim);
        const bf16 *expanded = expanded_rows(key);
        to.template fill_columns<PAGE_TOKENS, THREADS>([&](int column) {
            bool is_expanded = Shape::LATENT && column < p.nope_dim;
            return column_source{(is_expanded ? expanded : cached) + column,
                                 is_expanded ? p.expanded_width : p.cache_stride,
                                 column < op.qk_dim ? end_key - key : 0};
        });
    }

    __device__ __forceinline__ void load_value_page(shared_tile<Shape::V> to, int key) const
    {
        if constexpr (Shape::FP8)
            return load_coded(to, p.n_kv_heads + kv_index, key);
        const attention_op &op = p.op;
        const bf16 *values = Shape::LATENT ? expanded_rows(key) + p.nope_dim
                                           : cached_rows(key) + (p.n_kv_heads + kv_index) * op.v_dim;
        int stride = Shape::LATENT ? p.expanded_width : p.cache_stride;
        to.template fill_columns<PAGE_TOKENS, THREADS>([&](int column) {
            return column_source{values + column, stride, column < op.v_dim ? end_key - key : 0};
        });
    }

    template <typename Visit> DEVICE void each_page(Visit visit)
    {
        unrolled<Shape::KEYS / PAGE_TOKENS>([&](int page) { visit(page * PAGE_TOKENS); });
    }

    __device__ __forceinline__ void load_keys(shared_tile<Shape::QK> to, int key) const
    {
        each_page([&](int row) { load_key_page(to.from_row(row), key + row); });
    }

    __device__ __forceinline__ void load_values(shared_tile<Shape::V> to, int key) const
    {
        each_page([&](int row) { load_value_page(to.from_row(row), key + row); });
    }

    /* Once this thread's copies into a tile of keys or values have landed. */
    __device__ __forceinline__ void widen(char *tile, bool has_values) const
    {
        if constexpr (Shape::FP8)
            each_page([&](int row) {
                coded::decode(shared_tile<Shape::V>{tile}.from_row(row), 0,
                              coded_columns::head(p.op.kv.fp8, has_values * p.n_kv_heads + kv_index));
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

    __device__ int output_width() const
    {
        return p.op.v_dim;
    }

    __device__ bf16 *output_of(int row) const
    {
        return has(row) ? p.op.out + (batch_row(row) * p.op.n_heads + head_of(row)) * p.op.v_dim : nullptr;
    }
};
