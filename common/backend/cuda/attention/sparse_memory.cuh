/* What the warp groups of sparse.cu hand to each other in shared memory. */
#pragma once

#include <type_traits>

#include "backend/cuda/attention/sparse_jobs.cuh"

constexpr int N_PAIRS = LINE_ITEMS / 2, HEAD_BYTES = MAX_LATENT_RANK * sizeof(bf16);

/* The last panel of a row holds its rotary channels. The queries' is multiplied from registers. */
template <typename Row> struct sparse_shape {
    static constexpr int QUERY_PANELS = (Row::N_CODED + Row::N_PLAIN) / LINE_ITEMS - 1;
    static constexpr bool HAS_WINDOW = QUERY_PANELS < LATENT_PANELS;
    using feed = std::conditional_t<Row::N_CODED == 0, plain_feed<Row>, coded_feed<Row>>;
};

/* What the scorer tells the adders with each tile. All but the first two are for a job's last. */
struct tile_note {
    float rescales[JOB_HEADS];
    bool ends_job, ends_block;
    sparse_job job;
    float inverses[JOB_HEADS];
    float2 angles[N_PAIRS];
};

template <typename Shape> struct sparse_memory {
    char queries[LATENT_PANELS * PANEL_BYTES];
    char tiles[STAGES][(Shape::QUERY_PANELS + 1) * PANEL_BYTES], weights[STAGES][PANEL_BYTES];
    tile_note notes[STAGES];
    tile_queue<STAGES> queue;
    arrival weighed[STAGES], queries_loaded;
};

/* Of the job's heads, a thread has two, eight apart. */
DEVICE int own_head(int half)
{
    return thread_now() % GROUP_THREADS / WARP * MMA_SIDE + half * 8 + thread_now() % WARP / 4;
}
