/* Experts' BF16 products for prompts on Hopper, in tiles of 128 rows by 256 channels.
 *
 * A block stays on its processor. One warp group loads, and runs on into the next tile while the two others,
 * which have half of the rows each, write this one. Each output is the same chain of steps as in product.cu.
 */
#include "backend/cuda/product/loaders.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int ROWS = TALL_TILE_ROWS, HALF_CHANNELS = 128, CHANNELS = 2 * HALF_CHANNELS, STAGES = 4;
constexpr int THREADS = 3 * GROUP_THREADS, WARP_ROWS = 16, HALF_PIECES = HALF_CHANNELS / 8;

struct wide_memory {
    struct {
        char weights[2][HALF_CHANNELS * LINE_BYTES], inputs[ROWS * LINE_BYTES];
    } stages[STAGES];
    char outputs[ROWS / WARP_ROWS][WARP_ROWS * LINE_BYTES];
    tile_queue<STAGES> queue;
};

/* Calls visit(rows, index among their tiles of channels). Empty tiles of rows come last. */
template <typename Visit> DEVICE void each_tile(const product &p, Visit visit)
{
    int n_across = p.weights.n_out / CHANNELS;
    for (int index = blockIdx.x; index < p.groups.n_tiles * n_across; index += gridDim.x) {
        row_tile tile = p.groups.tiles[index / n_across];
        tile.n_rows = agreed(tile.n_rows);
        if (tile.n_rows == 0)
            return;
        visit(tile, index % n_across);
    }
}

/* A gated tile's second half holds the partners of its first. */
DEVICE void load_tiles_in_turn(const product &p, const CUtensorMap &weights, wide_memory &shared)
{
    constexpr int PASS = GROUP_THREADS / 8, PASSES = ROWS / PASS;
    int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    int halves_apart = halving(p) ? p.weights.n_out / 2 : HALF_CHANNELS;
    unsigned n = 0;
    each_tile(p, [&](const row_tile &tile, int across) {
        const bf16 *lines[PASSES];
        unrolled<PASSES>([&](int i) {
            int row = output_row(p, tile, min(line + i * PASS, tile.n_rows - 1)) / p.groups.outputs_per_input;
            lines[i] = p.op.in + (int64_t)row * p.op.in_stride + piece * 8;
        });
        int first = tile.matrix * p.weights.n_out + across * (CHANNELS >> halving(p));
        for (int panel = 0; panel < p.weights.n_in / LINE_ITEMS; panel++, n++) {
            auto &stage = shared.stages[n % STAGES];
            arrival &filled = shared.queue.filled[n % STAGES];
            shared.queue.await_room(n);
            if (threadIdx.x == 0) {
                filled.expect(sizeof stage.weights);
                unrolled<2>([&](int half) {
                    filled.copy_panels<false>(stage.weights[half], weights, first + half * halves_apart,
                                              panel);
                });
            }
            unrolled<PASSES>([&](int i) {
                if (line + i * PASS < tile.n_rows)
                    copy_async(shared_address(stage.inputs) + piece_offset(line, piece) +
                                   i * PASS * LINE_BYTES,
                               lines[i] + panel * LINE_ITEMS);
            });
            filled.arrive_after_copies();
        }
    });
    copy_commit();
    copy_wait<0>();
}

struct wide_sums {
    const product &p;
    wide_memory &shared;
    int warp = warp_index() - GROUP_THREADS / WARP;
    unsigned n = 0;
    float sums[CHANNELS / 8][4];

    template <bool ADDS> __device__ __forceinline__ void begin_stage()
    {
        auto &stage = shared.stages[n % STAGES];
        uint64_t inputs = describe_lines(shared_address(stage.inputs) + warp / 4 * (ROWS / 2) * LINE_BYTES);
        uint64_t weights = describe_lines(shared_address(stage.weights));
        shared.queue.await_tile(n++);
        publish_to_groups();
        group_begin();
        group_mma<false, ADDS>(sums, inputs, weights);
        unrolled<PANEL_STEPS - 1>(
            [&](int i) { group_mma(sums, inputs + 2 * (i + 1), weights + 2 * (i + 1)); });
        group_end_batch();
    }

    __device__ __forceinline__ void multiply(int n_panels)
    {
        pin(sums);
        begin_stage<false>();
        for (int panel = 1; panel < n_panels; panel++) {
            begin_stage<true>();
            group_wait<1>();
            shared.queue.free(n - 2);
        }
        group_wait();
        pin(sums);
        shared.queue.free(n - 1);
    }

    /* 64 columns at a time through shared memory, so that they leave in whole lines. */
    template <int N_PIECES, typename Pair>
    __device__ __forceinline__ void write(bf16 *out, int stride, const int (&rows)[4], Pair pair)
    {
        int lane = threadIdx.x % WARP;
        char *lines = shared.outputs[warp];
        unrolled<N_PIECES / 8>([&](int panel) {
            unrolled<8, 2>([&](int piece, int half) {
                *reinterpret_cast<uint32_t *>(lines + piece_offset(half * 8 + lane / 4, piece) +
                                              lane % 4 * 4) = pair(panel * 8 + piece, 2 * half);
            });
            __syncwarp();
            unrolled<4>([&](int i) {
                if (rows[i] >= 0)
                    *reinterpret_cast<uint4 *>(out + (int64_t)rows[i] * stride + panel * LINE_ITEMS +
                                               lane % 8 * 8) =
                        *reinterpret_cast<const uint4 *>(lines + piece_offset(4 * i + lane / 8, lane % 8));
            });
            __syncwarp();
        });
    }

    __device__ float activate(int piece, int i) const
    {
        float2 rounded = unpack_bf16(pack_bf16(sums[piece][i], sums[HALF_PIECES + piece][i]));
        return swiglu(rounded.x, rounded.y, p.op.limit);
    }

    __device__ __forceinline__ void compute(const row_tile &tile, int across)
    {
        int n_panels = p.weights.n_in / LINE_ITEMS, rows[4];
        if (tile.n_rows <= warp / 4 * (ROWS / 2)) {
            for (int panel = 0; panel < n_panels; panel++) {
                shared.queue.await_tile(n);
                __syncwarp();
                shared.queue.free(n++);
            }
            return;
        }
        unrolled<4>([&](int i) {
            int row = warp * WARP_ROWS + 4 * i + threadIdx.x % WARP / 8;
            rows[i] = row < tile.n_rows ? output_row(p, tile, row) : -1;
        });
        multiply(n_panels);
        if (p.op.activated)
            write<HALF_PIECES>(
                p.op.activated + across * HALF_CHANNELS, p.weights.n_out / 2, rows,
                [&](int piece, int i) { return pack_bf16(activate(piece, i), activate(piece, i + 1)); });
        else
            write<2 * HALF_PIECES>(
                (bf16 *)p.op.out + across * CHANNELS, p.op.out_stride, rows,
                [&](int piece, int i) { return pack_bf16(sums[piece][i], sums[piece][i + 1]); });
    }
};

static __global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(const __grid_constant__ product p, const __grid_constant__ CUtensorMap weights)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char wide_bytes[];
        auto &shared = *reinterpret_cast<wide_memory *>(wide_bytes);
        if (threadIdx.x == 0) {
            shared.queue.open(GROUP_THREADS + 1); /* One loader also arrives for the copy engine. */
            publish_to_groups();
        }
        __syncthreads();
        await_inputs();
        if (warp_index() < GROUP_THREADS / WARP) {
            use_registers<72>();
            load_tiles_in_turn(p, weights, shared);
        } else {
            use_registers<216>();
            wide_sums sums = {p, shared};
            each_tile(p, [&](const row_tile &tile, int across) { sums.compute(tile, across); });
        }
    }
}

bool cuda_wide_product_takes(const matmul_op *op, const row_groups *groups)
{
    const matrix &m = *op->weights;
    return device_has_warp_groups() && groups->tile_rows == ROWS && !matrix_type_is_coded(m.type) &&
           !op->f32_out && m.n_out % CHANNELS == 0 && m.n_in % LINE_ITEMS == 0;
}

void cuda_wide_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream)
{
    const matrix &m = *op->weights;
    int n_blocks =
        MIN(groups->n_tiles * (m.n_out / CHANNELS), cuda_attribute(cudaDevAttrMultiProcessorCount));
    launch(wide_kernel, n_blocks, THREADS, sizeof(wide_memory), stream, product{m, *op, *groups},
           describe_rows(m.data, m.n_in, HALF_CHANNELS, 1));
}
