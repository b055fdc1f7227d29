/* Hopper's products in tiles of 64 to 192 channels. Weights are the instruction's first operand ("swap AB"),
 * since its second can be as few as eight rows, and since FP4 can be widened only on the way there. */
#include "backend/cuda/product/dequantizing_sums.cuh"
#include "backend/cuda/runtime/clusters.cuh"

constexpr int GROUP_CHANNELS = 64;

/* Totals pass through shared memory, so that they leave in whole pieces of rows. */
template <typename S> struct output_area {
    static constexpr int ROWS = MIN(S::ROWS, S::GROUPS == 3 ? 64 : 32),
                         STRIDE = S::GROUPS * GROUP_CHANNELS + 4;
    /* A tile of fewer channels still reads 64 lines, which may reach this far past the stages. */
    static constexpr int BYTES = MAX(ROWS * STRIDE * 4, (GROUP_CHANNELS - 16) * LINE_BYTES);
};

template <typename S> struct narrow_sums {
    static constexpr int N = S::ROWS / 8;
    static constexpr int THREADS = S::GROUPS * GROUP_THREADS;
    using area = output_area<S>;
    const staged_product &job;
    stage_ring ring;
    int warp = warp_index() - GROUP_THREADS / WARP, lane = threadIdx.x % WARP;
    float totals[N][4];

    __device__ auto weight_steps(int panel) const
    {
        return steps_of(shared_address(ring.stage()) + panel * job.plan.panel_bytes +
                        warp / 4 * GROUP_CHANNELS * LINE_BYTES);
    }

    __device__ auto input_steps(int first_line) const
    {
        return steps_of(shared_address(ring.stage()) + S::PANELS * job.plan.panel_bytes +
                        first_line * LINE_BYTES);
    }

    __device__ __forceinline__ void add_bf16()
    {
        pin(totals);
        group_begin();
        unrolled<S::PANELS>([&](int panel) {
            group_line<S::TYPE, true>(totals, weight_steps(panel), input_steps(panel * S::ROWS));
        });
        group_finish();
        pin(totals);
        ring.free(ring.index);
    }

    /* A stage is taken in pieces of a panel by at most 64 rows. One is promoted while the next is multiplied.
     */
    static constexpr int PIECE_N = MIN(N, 8), PARTS = N / PIECE_N, PIECES = S::PANELS * PARTS;
    struct pieces {
        float sums[2][PIECE_N][4];
        uint32_t widened[S::PANELS][LINE_STEPS][4];
    };

    __device__ const char *units(int panel) const
    {
        return ring.scales() + panel * unit_bytes(S::TYPE);
    }

    template <int PIECE> __device__ __forceinline__ void begin_piece(pieces &held)
    {
        constexpr int PANEL = PIECE / PARTS;
        if constexpr (S::TYPE == DTYPE_E2M1 && PIECE % PARTS == 0) {
            widen_e2m1(held.widened[PANEL], ring.stage() + PANEL * job.plan.panel_bytes, units(PANEL),
                       S::UNIT_STRIDE, channels_from(16 * warp));
            pin(held.widened[PANEL]);
        }
        group_begin();
        if constexpr (S::TYPE == DTYPE_E2M1)
            group_line<S::TYPE, false>(held.sums[PIECE % 2], held.widened[PANEL],
                                       input_steps(PIECE * PIECE_N * 8));
        else
            group_line<S::TYPE, false>(held.sums[PIECE % 2], weight_steps(PANEL),
                                       input_steps(PIECE * PIECE_N * 8));
        group_end_batch();
    }

    template <int PIECE> __device__ __forceinline__ void end_pieces(pieces &held)
    {
        constexpr bool IS_LAST = PIECE + 1 == PIECES;
        if constexpr (!IS_LAST)
            begin_piece<PIECE + 1>(held);
        auto input_scales = reinterpret_cast<const float2 *>(ring.scales() + job.plan.input_scales_at);
        float2 across = read_block_scales<S::TYPE>(units(PIECE / PARTS), S::UNIT_STRIDE, 16 * warp),
               along[PIECE_N];
        unrolled<PIECE_N>([&](int n) { along[n] = input_scales[(PIECE * PIECE_N + n) * 4 + lane % 4]; });
        group_wait<IS_LAST ? 0 : 1>();
        pin(held.sums[PIECE % 2]);
        if constexpr (IS_LAST)
            ring.free(ring.index);
        unrolled<PIECE_N>([&](int n) {
            promote(totals[PIECE % PARTS * PIECE_N + n], held.sums[PIECE % 2][n], across, along[n]);
        });
        pin(totals);
        if constexpr (!IS_LAST)
            end_pieces<PIECE + 1>(held);
    }

    __device__ __forceinline__ void add_coded()
    {
        pieces held;
        begin_piece<0>(held);
        end_pieces<0>(held);
    }

    __device__ __forceinline__ void add_parts()
    {
        step_range steps = own_steps<S>(job.plan);
        for (int step = steps.first; step < steps.end; step += job.plan.part_steps) {
            float sums[1][N][4] = {};
            int n_steps = min(job.plan.part_steps, steps.end - step);
            if (S::TYPE == DTYPE_U4 && job.p.runs.row_bytes == sizeof(uint32_t))
                add_dequantized<S, S::TYPE == DTYPE_U4>(sums, job, ring, channels_from(16 * warp), n_steps);
            else
                add_dequantized<S>(sums, job, ring, channels_from(16 * warp), n_steps);
            unrolled<N, 4>([&](int n, int i) { totals[n][i] += sums[0][n][i]; });
            if (!S::MAY_SPLIT)
                return;
        }
    }

    /* Each block of the cluster adds up some rows from all, through the stages, which are done with. */
    __device__ __forceinline__ void join_parts(int first_row, int end_row)
    {
        auto parts = reinterpret_cast<float4 *>(ring.memory) + threadIdx.x - GROUP_THREADS;
        meet(1, THREADS);
        unrolled<N>([&](int n) {
            parts[n * THREADS] = {totals[n][0], totals[n][1], totals[n][2], totals[n][3]};
        });
        cluster_arrive();
        cluster_wait();
        unrolled<N>([&](int n) {
            if (8 * n < first_row || 8 * n >= end_row)
                return;
            float4 part[MAX_PARTS] = {};
            unrolled<MAX_PARTS>([&](int i) {
                if (i < job.plan.cluster)
                    part[i] = read_in_block(parts + n * THREADS, i);
            });
            unrolled<4>([&](int i) { totals[n][i] = 0; });
            unrolled<MAX_PARTS>([&](int i) {
                totals[n][0] += part[i].x, totals[n][1] += part[i].y, totals[n][2] += part[i].z,
                    totals[n][3] += part[i].w;
            });
        });
        cluster_arrive();
    }

    /* A warp's eight adjacent channels of F32 fill a sector, so they need no staging. */
    __device__ __forceinline__ void write_f32(const product_tile &tile, const lane_finish &finish)
    {
        const matmul_op &op = job.p.op;
        int channel = channels_from(16 * warp).first, row = lane % 4 * 2;
        int n_channels = min(tile.channels, job.p.weights.n_out - tile.across * tile.channels);
        float *to = (float *)op.out + (int64_t)(tile.rows.first + row) * op.out_stride +
                    tile.rows.matrix * op.out_step + tile.across * tile.channels + channel;
        unrolled<N, 4>([&](int n, int i) {
            if (row + 8 * n + i % 2 < tile.rows.n_rows && channel + i / 2 * GROUP_ROWS < n_channels)
                to[(int64_t)(8 * n + i % 2) * op.out_stride + i / 2 * GROUP_ROWS] = finish(totals[n], i);
        });
    }

    __device__ __forceinline__ void write(const product_tile &tile, const lane_finish &finish, int first_row,
                                          int end_row)
    {
        float *staged = reinterpret_cast<float *>(ring.memory + job.plan.extra_at);
        unrolled<S::ROWS / area::ROWS>([&](int pass) {
            product_tile part = tile;
            int first = max(pass * area::ROWS, first_row);
            part.rows.first += first;
            part.rows.n_rows = min((pass + 1) * area::ROWS, end_row) - first;
            if (part.rows.n_rows <= 0)
                return;
            meet(1, THREADS);
            unrolled<area::ROWS / 8>([&](int n) {
                store_totals(staged + n * 8 * area::STRIDE + 16 * warp, area::STRIDE,
                             totals[pass * area::ROWS / 8 + n], finish);
            });
            meet(1, THREADS);
            write_output(job.p, part, staged + first % area::ROWS * area::STRIDE, area::STRIDE,
                         threadIdx.x - GROUP_THREADS, THREADS);
        });
    }

    __device__ __forceinline__ void compute(const product_tile &tile)
    {
        lane_finish finish(job.p, tile, channels_from(16 * warp));
        unrolled<N, 4>([&](int n, int i) { totals[n][i] = 0; });
        if constexpr (S::DEQUANTIZES)
            add_parts();
        else
            for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
                ring.await_stage(job.p.groups.in_rows != nullptr);
                if constexpr (S::CODED)
                    add_coded();
                else
                    add_bf16();
            }
        if (S::TYPE == DTYPE_BF16 && job.p.op.f32_out && !is_grouped(job.p))
            return write_f32(tile, finish);
        int cluster = S::MAY_SPLIT ? job.plan.cluster : 1, share = CEIL_DIV(N, cluster) * 8;
        int first_row = blockIdx.x % cluster * share, end_row = min(first_row + share, tile.rows.n_rows);
        if (cluster > 1)
            join_parts(first_row, end_row);
        write(tile, finish, first_row, end_row);
        if (cluster > 1)
            cluster_wait(); /* until no block reads this one's memory */
    }
};

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, S::GROUPS == 1 ? 2 : 1)
    narrow_kernel(const __grid_constant__ staged_product job)
{
    if constexpr (HAS_WARP_GROUPS)
        run_stages<S>(job, [&](stage_ring ring) {
            narrow_sums<S> sums = {job, ring};
            each_tile<S>(job, ring, [&](const product_tile &tile) { sums.compute(tile); });
        });
}

/* Dequantised tiles of 64 rows that are too many to be resident go in threes, which share their inputs. */
int narrow_channels(const product &p, int tile_rows)
{
    if (tile_rows == 64 && is_dequantized(p.weights) && count_parts(p) == 1 &&
        count_tiles(p, tile_rows, GROUP_CHANNELS) > 2 * cuda_attribute(cudaDevAttrMultiProcessorCount))
        return 3 * GROUP_CHANNELS;
    return tile_rows <= (is_dequantized(p.weights) ? 64 : 32) ? GROUP_CHANNELS : 2 * GROUP_CHANNELS;
}

static int count_resident(const product &p, int tile_rows)
{
    return cuda_attribute(cudaDevAttrMultiProcessorCount) *
           (narrow_channels(p, tile_rows) == GROUP_CHANNELS ? 2 : 1);
}

int narrow_cluster(const product &p, int tile_rows)
{
    int n_parts = count_parts(p);
    return count_tiles(p, tile_rows, narrow_channels(p, tile_rows)) * n_parts <= count_resident(p, tile_rows)
               ? n_parts
               : 1;
}

template <typename S> static void launch_shape(const product &p, cudaStream_t stream)
{
    int channels = S::ROWS == MIN_TILE_ROWS && !S::DEQUANTIZES ? spread_channels(p, S::ROWS)
                                                               : narrow_channels(p, S::ROWS);
    int cluster = narrow_cluster(p, S::ROWS), n_blocks = count_tiles(p, S::ROWS, channels) * cluster;
    int shared_bytes = S::GROUPS > 1 ? WHOLE_SHARED_BYTES : shared_bytes_for(n_blocks);
    stage_plan plan = plan_stages<S>(p, channels, shared_bytes, output_area<S>::BYTES);
    plan.cluster = cluster;
    launch_clusters(narrow_kernel<S>, cluster > 1 ? n_blocks : MIN(n_blocks, count_resident(p, S::ROWS)),
                    cluster, S::THREADS, shared_bytes, stream, describe_stages<S>(p, plan));
}

using launcher = void (*)(const product &, cudaStream_t);

template <dtype TYPE, dtype INPUT> static launcher shape_among(int rows, int channels)
{
    constexpr int TWO_UNLESS_DEQUANTIZED = dequantizes(TYPE, INPUT) ? 1 : 2;
    if constexpr (dequantizes(TYPE, INPUT)) {
        if (rows == 8)
            return launch_shape<stage_shape<TYPE, INPUT, 8, 4, 1>>;
        if (channels == 3 * GROUP_CHANNELS)
            return launch_shape<stage_shape<TYPE, INPUT, 64, 1, 3>>;
    }
    return rows <= 16   ? launch_shape<stage_shape<TYPE, INPUT, 16, 2, 1>>
           : rows == 32 ? launch_shape<stage_shape<TYPE, INPUT, 32, 2, 1>>
           : rows == 64
               ? launch_shape<stage_shape<TYPE, INPUT, 64, TWO_UNLESS_DEQUANTIZED, TWO_UNLESS_DEQUANTIZED>>
               : launch_shape<
                     stage_shape<TYPE, INPUT, 128, TYPE == DTYPE_E2M1 && INPUT == DTYPE_E4M3 ? 2 : 1, 2>>;
}

void launch_narrow(const product &p, int tile_rows, cudaStream_t stream)
{
    dtype type = p.weights.format.element;
    auto shape = type == DTYPE_BF16            ? shape_among<DTYPE_BF16, DTYPE_BF16>
                 : type == DTYPE_E4M3          ? shape_among<DTYPE_E4M3, DTYPE_E4M3>
                 : type == DTYPE_U4            ? shape_among<DTYPE_U4, DTYPE_BF16>
                 : p.weights.format.fp8_inputs ? shape_among<DTYPE_E2M1, DTYPE_E4M3>
                                               : shape_among<DTYPE_E2M1, DTYPE_BF16>;
    shape(tile_rows, narrow_channels(p, tile_rows))(p, stream);
}
