/* How the adders of latent.cu bring tiles of 64 keys into shared memory.
 *
 * They call `start` and, once the queries have left the last stage, `fill_last_stage`. Then they call
 * `refill` after adding each tile. The scorer calls `await` before it scores a tile, again after any
 * EARLY_PANELS, and `clear_tail` at the end. */
#pragma once

#include "backend/cuda/attention/latent_rows.cuh"
#include "backend/cuda/attention/splits.cuh"

constexpr int THREADS = GROUP_THREADS + ADDERS;
constexpr int TILE_BYTES = (LATENT_PANELS + 1) * PANEL_BYTES; /* Weights replace the rotary panel. */

enum { SCORED = 1, ADDED }; /* barriers */

/* What a block is to do, in shared memory. */
struct key_range {
    portion work;
    int first_key, end_key;

    __device__ int n_keys() const
    {
        return min(end_key, work.length) - first_key;
    }

    __device__ bool has_tile(int tile) const
    {
        return first_key + tile * KEYS < end_key;
    }

    __device__ int page_of(const decode_params &p, int tile) const
    {
        return tile * KEYS < n_keys() ? p.op.kv.pages[work.table + first_key / KEYS + tile] : 0;
    }
};

/* Whole BF16 pages, through the copy engine. */
struct page_feed {
    static constexpr int STAGES = 3, EARLY_PANELS = 0;

    struct memory {
        char tiles[STAGES][TILE_BYTES];
        arrival arrivals[STAGES];

        __device__ void open()
        {
            unrolled<STAGES>([&](int stage) { arrivals[stage].open(); });
            publish_to_groups();
        }
    };

    const decode_params &p;
    const CUtensorMap &rows;
    const key_range &range;
    memory &shared;
    int next_page; /* Its number is fetched a page ahead. */

    __device__ __forceinline__ void copy(int tile, int stage)
    {
        if (thread_now() != 0 || !range.has_tile(tile))
            return;
        shared.arrivals[stage].expect(TILE_BYTES);
        shared.arrivals[stage].copy_panels<true>(shared.tiles[stage], rows, next_page * PAGE_TOKENS, 0);
        next_page = range.page_of(p, tile + 1);
    }

    __device__ __forceinline__ void start()
    {
        next_page = range.page_of(p, 0);
        unrolled<STAGES - 1>([&](int tile) { copy(tile, tile); });
    }

    __device__ __forceinline__ void fill_last_stage()
    {
        copy(STAGES - 1, STAGES - 1);
    }

    __device__ __forceinline__ void refill(unsigned added)
    {
        meet(ADDED, ADDERS);
        copy(added + STAGES, added % STAGES);
    }

    DEVICE bool is_ready(memory &shared, unsigned tile)
    {
        return __all_sync(ALL_LANES, shared.arrivals[tile % STAGES].is_over(tile / STAGES));
    }

    DEVICE void await(memory &shared, unsigned tile)
    {
        shared.arrivals[tile % STAGES].await(tile / STAGES);
    }

    /* Unwritten rows may hold NaN, which a weight of 0 would not hide. */
    DEVICE void clear_tail(char *tile, int n_keys)
    {
        int column = thread_now() % 64 * 8;
#pragma unroll 1
        for (int row = n_keys + thread_now() / 64 % 2; row < KEYS; row += 2)
            *reinterpret_cast<uint4 *>(key_tile{tile}.at(row, column)) = {};
    }
};

/* FP8 pages. Each warp has eight keys of each tile: it copies them as they are, and then spreads them over
 * the tile in BF16. The scorer follows close behind, so that it is done when these warps turn to adding. */
struct coded_feed {
    using row_type = fixed_row<MAX_LATENT_RANK, FP8_LATENT_GROUP, MAX_LATENT_ROPE>;
    static constexpr int STAGES = 2, EARLY_PANELS = 6, WARP_KEYS = 8,
                         WARP_BYTES = WARP_KEYS * row_type::BYTES;
    static_assert(row_type::BYTES % 32 == 16); /* so that eight rows cover all the banks */

    struct memory {
        char tiles[STAGES][TILE_BYTES];
        char rows[KEYS][row_type::BYTES];
        arrival copied[ADDERS / WARP], spread[STAGES][2]; /* the early panels, and the others */

        __device__ void open()
        {
            unrolled<ADDERS / WARP>([&](int warp) { copied[warp].open(); });
            unrolled<STAGES, 2>([&](int stage, int late) { spread[stage][late].open(ADDERS / WARP); });
            publish_to_groups();
        }
    };

    const decode_params &p;
    const key_range &range;
    memory &shared;

    __device__ const char *own_rows(int tile) const
    {
        return static_cast<const char *>(p.op.kv.cache) +
               (size_t)range.page_of(p, tile) * (KEYS * row_type::BYTES) + thread_now() / WARP * WARP_BYTES;
    }

    /* There is room for one tile's copy, so the next waits in the L2 cache. */
    __device__ __forceinline__ void copy(int tile)
    {
        if (thread_now() % WARP || !range.has_tile(tile))
            return;
        unsigned warp = thread_now() / WARP;
        shared.copied[warp].expect(WARP_BYTES);
        shared.copied[warp].copy_bytes(shared.rows[warp * WARP_KEYS], own_rows(tile), WARP_BYTES);
        prefetch_bytes(own_rows(tile + 1), WARP_BYTES);
    }

    __device__ __forceinline__ void pass_panels(unsigned tile, int late)
    {
        publish_to_groups();
        __syncwarp();
        if (thread_now() % WARP == 0)
            shared.spread[tile % STAGES][late].arrive();
    }

    /* Each eight lanes take the same columns of the warp's eight keys. Unwritten rows get scales of 0. */
    __device__ __forceinline__ void spread(unsigned index)
    {
        constexpr int PANEL = PANEL_BYTES / sizeof(uint4), N_STEPS = LATENT_PANELS + MAX_LATENT_ROPE / 32;
        char *tile = shared.tiles[index % STAGES];
        unsigned key = thread_now() / WARP * WARP_KEYS + thread_now() % WARP_KEYS,
                 quarter = thread_now() % WARP / WARP_KEYS;
        const char *row = shared.rows[key], *own = row + quarter * 16;
        uint32_t selector = (int)(index * KEYS + key) < range.n_keys() ? 0x3232 : 0x4444;
        auto place = [&](int piece) { return reinterpret_cast<uint4 *>(tile + piece_offset(key, piece)); };
        auto scale_of = [&](int panel) {
            return reinterpret_cast<const uint32_t *>(row +
                                                      MAX_LATENT_RANK)[panel * LINE_ITEMS / row_type::GROUP];
        };
        /* Each read is a step ahead of the writes, which the compiler cannot arrange. */
        auto read = [&](int step) {
            int plain = step - LATENT_PANELS;
            return *reinterpret_cast<const uint4 *>(
                own + (plain < 0 ? step * LINE_ITEMS : row_type::PLAIN_AT + plain * 64));
        };
        shared.copied[thread_now() / WARP].await(index);
        uint4 next = read(0);
        uint32_t next_scale = scale_of(0);
        unrolled<N_STEPS>([&](int step) {
            uint4 items = next;
            uint32_t scales = __byte_perm(next_scale, 0, selector);
            if (step + 1 < N_STEPS)
                next = read(step + 1);
            if (step + 1 < LATENT_PANELS)
                next_scale = scale_of(step + 1);
            if (step == EARLY_PANELS)
                pass_panels(index, 0);
            if (int plain = step - LATENT_PANELS; plain >= 0) {
                place(plain * 4 + quarter)[LATENT_PANELS * PANEL] = items;
            } else {
                place(2 * quarter)[step * PANEL] = decode_eight(items.x, items.y, scales);
                place(2 * quarter + 1)[step * PANEL] = decode_eight(items.z, items.w, scales);
            }
        });
        pass_panels(index, 1);
    }

    /* The copy of this tile has begun, and that of the next will. */
    __device__ __forceinline__ void fill(unsigned tile)
    {
        if (!range.has_tile(tile))
            return;
        spread(tile);
        copy(tile + 1);
    }

    __device__ __forceinline__ void start()
    {
        copy(0);
        fill(0);
    }

    __device__ __forceinline__ void fill_last_stage()
    {
        fill(1);
    }

    __device__ __forceinline__ void refill(unsigned added)
    {
        meet(ADDED, ADDERS);
        fill(added + STAGES);
    }

    DEVICE bool is_ready(memory &, unsigned)
    {
        return false;
    }

    DEVICE void await(memory &shared, unsigned tile, bool late = false)
    {
        shared.spread[tile % STAGES][late].await(tile / STAGES);
    }

    DEVICE void clear_tail(char *, int)
    {
    }
};
