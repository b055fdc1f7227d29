/* Hopper's products in tiles of 64 or 128 channels. Weights are the instruction's first operand ("swap AB"),
 * since its second can be as few as eight rows, and since FP4 can be widened only on the way there. */
#include "backend/cuda/product/stages.cuh"

constexpr int GROUP_CHANNELS = 64;

/* Totals pass through shared memory, so that they leave in whole pieces of rows. */
template <typename S> struct output_area {
    static constexpr int ROWS = MIN(S::ROWS, 32), STRIDE = S::GROUPS * GROUP_CHANNELS + 4;
    /* A tile of fewer channels still reads 64 lines, which may reach this far past the stages. */
    static constexpr int BYTES = MAX(ROWS * STRIDE * 4, (GROUP_CHANNELS - 16) * LINE_BYTES);
};

/* A few rows, which each block codes for itself to save a launch. They lie whole in shared memory, as
 * [16 columns, row] without swizzling, and what the instruction reads for the missing rows is ignored. */
struct few_rows {
    static constexpr int BATCH = 8;
    char *codes;
    int n_rows, n_blocks;

    static __host__ __device__ int bytes(int n_rows, int n_blocks)
    {
        return n_blocks * (n_rows * E4M3_BLOCK + FEW_ROWS * (int)sizeof(float)) + LINE_BYTES;
    }

    __device__ float *scales(int block) const
    {
        return reinterpret_cast<float *>(codes + n_blocks * n_rows * E4M3_BLOCK) + block * FEW_ROWS;
    }

    __device__ void fetch(const product &p, const row_tile &rows) const
    {
        constexpr int PASS = GROUP_THREADS / CODING_LANES;
        int lane = threadIdx.x % CODING_LANES, n_runs = n_rows * n_blocks;
        const bf16 *in =
            p.op.in + (int64_t)input_row(p, rows, 0) * p.op.in_stride + head_of(p, rows) * p.op.in_step;
        for (int first = threadIdx.x % GROUP_THREADS / CODING_LANES; first < n_runs; first += BATCH * PASS) {
            uint4 bits[BATCH];
            int blocks[BATCH];
            unrolled<BATCH>([&](int i) {
                int run = first + i * PASS, block = blocks[i] = n_rows == 1 ? run : run / n_rows;
                int column = block * E4M3_BLOCK + lane * 8;
                const bf16 *from = in + (run - block * n_rows) * p.op.in_stride + column;
                bits[i] = column < p.weights.n_in ? *reinterpret_cast<const uint4 *>(from) : uint4{};
            });
            unrolled<BATCH>([&](int i) {
                int block = blocks[i], row = first + i * PASS - block * n_rows;
                if (block >= n_blocks)
                    return;
                float scale;
                *reinterpret_cast<uint2 *>(codes + ((block * 8 + lane / 2) * n_rows + row) * 16 +
                                           lane % 2 * 8) = code8(bits[i], scale);
                if (lane == 0)
                    scales(block)[row] = scale;
            });
        }
        publish_to_groups();
        meet(1, GROUP_THREADS);
    }

    __device__ auto steps(int block) const
    {
        uint64_t pitch = n_rows, start = (shared_address(codes) >> 4) + block * 8 * n_rows;
        return [=](int step) { return (start + 2 * step * pitch) | pitch << 16 | pitch << 32; };
    }
};

template <typename S> struct narrow_sums {
    static constexpr int N = S::ROWS / 8;
    using area = output_area<S>;
    const staged_product &job;
    stage_ring ring;
    few_rows own;
    int warp = warp_index() - GROUP_THREADS / WARP, lane = threadIdx.x % WARP;
    float totals[N][4];

    __device__ auto weight_steps(int panel) const
    {
        return steps_of(shared_address(ring.stage()) + panel * job.plan.panel_bytes +
                        warp / 4 * GROUP_CHANNELS * LINE_BYTES);
    }

    __device__ auto input_steps(int step, int panel) const
    {
        if constexpr (S::OWN_INPUTS)
            return own.steps(step * S::PANELS + panel);
        else
            return steps_of(shared_address(ring.stage()) + S::PANELS * job.plan.panel_bytes +
                            panel * S::ROWS * LINE_BYTES);
    }

    __device__ float2 input_scales(int step, int panel, int n) const
    {
        if constexpr (S::OWN_INPUTS)
            return reinterpret_cast<const float2 *>(
                own.scales(step * S::PANELS + panel))[lane % (FEW_ROWS / 2)];
        else
            return reinterpret_cast<const float2 *>(ring.scales() +
                                                    job.plan.input_scales_at)[(panel * N + n) * 4 + lane % 4];
    }

    __device__ __forceinline__ void add_bf16(int step)
    {
        pin(totals);
        group_begin();
        unrolled<S::PANELS>([&](int panel) {
            group_line<S::TYPE, true>(totals, weight_steps(panel), input_steps(step, panel));
        });
        group_finish();
        pin(totals);
        ring.free(ring.index);
    }

    __device__ __forceinline__ void add_coded(int step)
    {
        float sums[S::PANELS][N][4];
        [[maybe_unused]] uint32_t widened[S::PANELS][LINE_STEPS][4];
        float2 across[S::PANELS], along[S::PANELS][N];
        auto units = [&](int panel) { return ring.scales() + panel * unit_bytes(S::TYPE); };
        if constexpr (S::TYPE == DTYPE_E2M1)
            unrolled<S::PANELS>([&](int panel) {
                widen_e2m1(widened[panel], ring.stage() + panel * job.plan.panel_bytes, units(panel),
                           S::UNIT_STRIDE, 16 * warp);
                pin(widened[panel]);
            });
        group_begin();
        unrolled<S::PANELS>([&](int panel) {
            if constexpr (S::TYPE == DTYPE_E2M1)
                group_line<S::TYPE, false>(sums[panel], widened[panel], input_steps(step, panel));
            else
                group_line<S::TYPE, false>(sums[panel], weight_steps(panel), input_steps(step, panel));
        });
        group_end_batch();
        unrolled<S::PANELS>([&](int panel) {
            across[panel] = read_block_scales<S::TYPE>(units(panel), S::UNIT_STRIDE, 16 * warp);
            unrolled<N>([&](int n) { along[panel][n] = input_scales(step, panel, n); });
        });
        group_wait();
        ring.free(ring.index);
        unrolled<S::PANELS>([&](int panel) {
            pin(sums[panel]);
            unrolled<N>([&](int n) { promote(totals[n], sums[panel][n], across[panel], along[panel][n]); });
        });
    }

    __device__ __forceinline__ void write(const product_tile &tile, float2 row_scales)
    {
        constexpr int THREADS = S::GROUPS * GROUP_THREADS;
        float *staged = reinterpret_cast<float *>(ring.memory + job.plan.extra_at);
        unrolled<S::ROWS / area::ROWS>([&](int pass) {
            product_tile part = tile;
            part.rows.first += pass * area::ROWS;
            part.rows.n_rows = min(area::ROWS, tile.rows.n_rows - pass * area::ROWS);
            if (part.rows.n_rows <= 0)
                return;
            meet(1, THREADS);
            unrolled<area::ROWS / 8>([&](int n) {
                store_totals(staged + n * 8 * area::STRIDE + 16 * warp, area::STRIDE,
                             totals[pass * area::ROWS / 8 + n], row_scales);
            });
            meet(1, THREADS);
            write_output(job.p, part, staged, area::STRIDE, threadIdx.x - GROUP_THREADS, THREADS);
        });
    }

    __device__ __forceinline__ void compute(const product_tile &tile)
    {
        const product &p = job.p;
        float2 row_scales = read_row_scales<S::TYPE>(p, tile, 16 * warp);
        if constexpr (S::OWN_INPUTS) {
            own = {ring.memory + job.plan.extra_at + area::BYTES, p.groups.matrices ? 1 : p.op.n_rows,
                   job.plan.n_steps * S::PANELS};
            if (!p.overlaps)
                await_inputs();
            own.fetch(p, tile.rows);
        }
        unrolled<N, 4>([&](int n, int i) { totals[n][i] = 0; });
        for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
            ring.await_stage(p.groups.in_rows != nullptr);
            if constexpr (S::CODED)
                add_coded(step);
            else
                add_bf16(step);
        }
        write(tile, row_scales);
    }
};

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, S::GROUPS == 1 ? 2 : 1)
    narrow_kernel(const __grid_constant__ staged_product job)
{
    if constexpr (HAS_WARP_GROUPS)
        run_stages<S>(job, [&](stage_ring ring) {
            narrow_sums<S> sums = {job, ring};
            each_tile<S>(job, [&](const product_tile &tile) { sums.compute(tile); });
        });
}

/* Where tiles are few, each takes fewer channels than the instruction could, so that all processors load. */
template <typename S> static void launch_shape(const product &p, int input_bytes, cudaStream_t stream)
{
    int n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount), channels = S::GROUPS * GROUP_CHANNELS;
    auto count_tiles = [&](int each) {
        return CEIL_DIV(p.weights.n_out, each) * count_row_tiles(p, S::ROWS) * count_heads(p);
    };
    while (S::ROWS <= MIN_TILE_ROWS && channels > 16 && count_tiles(channels / 2) <= n_processors)
        channels /= 2;
    int n_tiles = count_tiles(channels), n_resident = S::GROUPS == 1 ? 2 * n_processors : n_processors;
    int shared_bytes = S::GROUPS == 2            ? WHOLE_SHARED_BYTES
                       : n_tiles <= n_processors ? ALONE_SHARED_BYTES
                                                 : SHARING_SHARED_BYTES;
    stage_plan plan = plan_stages<S>(p, channels, shared_bytes, output_area<S>::BYTES + input_bytes);
    launch(narrow_kernel<S>, S::OWN_INPUTS ? n_tiles : MIN(n_tiles, n_resident), S::THREADS, shared_bytes,
           stream, describe_stages<S>(p, plan));
}

constexpr int FEW_PANELS = 4;

static int few_rows_bytes(const product &p)
{
    return few_rows::bytes(p.groups.matrices ? 1 : p.op.n_rows,
                           ROUND_UP(CEIL_DIV(p.weights.n_in, E4M3_BLOCK), FEW_PANELS));
}

bool few_rows_fit(const product &p)
{
    return few_rows_bytes(p) <= 36 * 1024; /* which leaves two stages */
}

void launch_few_rows(const product &p, cudaStream_t stream)
{
    auto shape = p.weights.type == DTYPE_E4M3 ? launch_shape<stage_shape<DTYPE_E4M3, 8, FEW_PANELS, 1, true>>
                                              : launch_shape<stage_shape<DTYPE_E2M1, 8, FEW_PANELS, 1, true>>;
    shape(p, few_rows_bytes(p), stream);
}

int narrow_channels(int tile_rows)
{
    return tile_rows <= 32 ? GROUP_CHANNELS : 2 * GROUP_CHANNELS;
}

template <dtype TYPE> static auto shape_among(int rows)
{
    return rows == 16   ? launch_shape<stage_shape<TYPE, 16, 2, 1>>
           : rows == 32 ? launch_shape<stage_shape<TYPE, 32, 2, 1>>
           : rows == 64 ? launch_shape<stage_shape<TYPE, 64, 2, 2>>
                        : launch_shape<stage_shape<TYPE, 128, 1, 2>>;
}

void launch_narrow(const product &p, int tile_rows, cudaStream_t stream)
{
    auto shape = p.weights.type == DTYPE_BF16   ? shape_among<DTYPE_BF16>(tile_rows)
                 : p.weights.type == DTYPE_E4M3 ? shape_among<DTYPE_E4M3>(tile_rows)
                                                : shape_among<DTYPE_E2M1>(tile_rows);
    shape(p, 0, stream);
}
