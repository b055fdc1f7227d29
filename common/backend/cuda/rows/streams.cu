/* The residual of several streams, in two kernels.
 *
 * The first cuts the columns into slices at fixed places, so that even one row spreads its weights over the
 * GPU. It updates a slice of the streams and leaves their products with it. The second adds up a row's slices
 * in order, and makes the output and the next mixes. */
#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/kernels.h"

constexpr int SLICE_WARPS = 4, SLICE_COLUMNS = SLICE_WARPS * MMA_SIDE;
constexpr int WEIGHT_TILES = STREAM_WEIGHTS / 8;
constexpr int SQUARES = STREAM_WEIGHTS,
              SLICE_SUMS = SQUARES + 1; /* The sum of squares follows the products. */
constexpr int MAX_UPDATE_BLOCKS = 1024; /* Past that, a block keeps its weights for more rows. */

static_assert(N_STREAMS == 4 && STREAM_WEIGHTS % 8 == 0 && SLICE_SUMS <= WARP);

/* Four F32 numbers for tensor cores, each as the sum of two in BF16. */
struct split_four {
    uint32_t high[2], low[2];
};

DEVICE split_four split(const float (&x)[4])
{
    split_four parts;
    unrolled<2>([&](int i) {
        parts.high[i] = pack_bf16(x[2 * i], x[2 * i + 1]);
        float2 high = unpack_bf16(parts.high[i]);
        parts.low[i] = pack_bf16(x[2 * i] - high.x, x[2 * i + 1] - high.y);
    });
    return parts;
}

DEVICE void load4(float (&to)[4], const float *from)
{
    float4 x = *reinterpret_cast<const float4 *>(from);
    to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
}

DEVICE void load4(float (&to)[4], const bf16 *from)
{
    uint2 bits = *reinterpret_cast<const uint2 *>(from);
    float2 low = unpack_bf16(bits.x), high = unpack_bf16(bits.y);
    to[0] = low.x, to[1] = low.y, to[2] = high.x, to[3] = high.y;
}

/* Step 1, for four columns of a row. `x` starts as zeros. */
DEVICE void update_streams(const join_streams_op &op, int64_t row, int column, float (&x)[N_STREAMS][4])
{
    float in[4];
    load4(in, op.in + row * op.width + column);
    if (op.first) {
        if (op.seeds)
            unrolled<N_STREAMS>([&](int to) {
                load4(x[to], op.seeds + (row * (1 + N_STREAMS) + 1 + to) * op.width + column);
            });
        unrolled<N_STREAMS, 4>([&](int to, int i) { x[to][i] += in[i]; });
        return;
    }
    float before[N_STREAMS][4], gains[N_STREAMS], mix[N_STREAMS][N_STREAMS];
    load4(gains, op.mixes + row * STREAM_MIXES);
    unrolled<N_STREAMS>([&](int from) {
        load4(before[from], op.streams + (row * N_STREAMS + from) * op.width + column);
        load4(mix[from], op.mixes + row * STREAM_MIXES + (1 + from) * N_STREAMS);
    });
    unrolled<N_STREAMS, 4>([&](int to, int i) {
        x[to][i] = gains[to] * in[i];
        unrolled<N_STREAMS>([&](int from) { x[to][i] = fmaf(mix[from][to], before[from][i], x[to][i]); });
    });
}

/* A warp's 16 columns of each stream. A lane has four of them, of weights and rows alike. */
struct slice_step {
    const join_streams_op &op;
    int column;
    split_four weights[WEIGHT_TILES][N_STREAMS];

    __device__ __forceinline__ void load_weights()
    {
        float loaded[WEIGHT_TILES][N_STREAMS][4] = {};
        unrolled<WEIGHT_TILES, N_STREAMS>([&](int tile, int stream) {
            int64_t index = tile * 8 + lane_row();
            if (column < op.width && index < (op.last ? N_STREAMS : STREAM_WEIGHTS))
                load4(loaded[tile][stream], op.project + (index * N_STREAMS + stream) * op.width + column);
        });
        unrolled<WEIGHT_TILES, N_STREAMS>(
            [&](int tile, int stream) { weights[tile][stream] = split(loaded[tile][stream]); });
    }

    /* For the 16 rows from `first_row` on. */
    __device__ __forceinline__ void run(int first_row, float (&sums)[MMA_SIDE][SLICE_SUMS]) const
    {
        float x[2][N_STREAMS][4] = {}, products[WEIGHT_TILES][4] = {}, squares[2] = {};
        auto row_of = [&](int half) -> int64_t { return first_row + half * 8 + lane_row(); };
        auto is_present = [&](int half) { return row_of(half) < op.n_rows && column < op.width; };
        unrolled<2>([&](int half) {
            if (is_present(half))
                update_streams(op, row_of(half), column, x[half]);
        });
        unrolled<2, N_STREAMS>([&](int half, int stream) {
            const float(&own)[4] = x[half][stream];
            if (is_present(half))
                *reinterpret_cast<float4 *>(op.streams + (row_of(half) * N_STREAMS + stream) * op.width +
                                            column) = {own[0], own[1], own[2], own[3]};
            unrolled<4>([&](int i) { squares[half] = fmaf(own[i], own[i], squares[half]); });
        });
        unrolled<N_STREAMS>([&](int stream) {
            split_four upper = split(x[0][stream]), lower = split(x[1][stream]);
            uint32_t high[4] = {upper.high[0], lower.high[0], upper.high[1], lower.high[1]};
            uint32_t low[4] = {upper.low[0], lower.low[0], upper.low[1], lower.low[1]};
            unrolled<WEIGHT_TILES>([&](int tile) {
                const split_four &w = weights[tile][stream];
                mma_bf16(products[tile], low, w.high[0], w.high[1]);
                mma_bf16(products[tile], high, w.low[0], w.low[1]);
                mma_bf16(products[tile], high, w.high[0], w.high[1]);
            });
        });
        unrolled<2>([&](int half) {
            float *to = sums[half * 8 + lane_row()], total = warp_sum<4>(squares[half]);
            unrolled<WEIGHT_TILES, 2>(
                [&](int tile, int i) { to[tile * 8 + lane_column() + i] = products[tile][2 * half + i]; });
            if (threadIdx.x % 4 == 0)
                to[SQUARES] = total;
        });
    }
};

/* The grid is slices by tiles of rows. `sums` is [n_rows, slices, SLICE_SUMS]. */
static __global__ void __launch_bounds__(SLICE_WARPS *WARP, 3)
    update_kernel(const __grid_constant__ join_streams_op op, float *sums)
{
    __shared__ float warp_sums[SLICE_WARPS][MMA_SIDE][SLICE_SUMS];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    slice_step step = {op, (int)blockIdx.x * SLICE_COLUMNS + warp * MMA_SIDE + lane % 4 * 4};
    step.load_weights();
    await_inputs();
    for (int first = blockIdx.y * MMA_SIDE; first < op.n_rows; first += gridDim.y * MMA_SIDE) {
        step.run(first, warp_sums[warp]);
        __syncthreads();
        for (int row = warp; row < min(MMA_SIDE, op.n_rows - first) && lane < SLICE_SUMS;
             row += SLICE_WARPS) {
            float total = 0;
            unrolled<SLICE_WARPS>([&](int i) { total += warp_sums[i][row][lane]; });
            sums[((size_t)(first + row) * gridDim.x + blockIdx.x) * SLICE_SUMS + lane] = total;
        }
        __syncthreads();
    }
}

/* Step 2. Lane i of every warp gets m[i]. */
DEVICE float add_slices(const join_streams_op &op, const float *sums)
{
    constexpr int WARP_SLICES = WARP * 8 / SLICE_COLUMNS; /* A warp adds up those of its own columns. */
    __shared__ float warp_sums[WARP][WARP];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    float total = 0;
    unrolled<WARP_SLICES>([&](int i) {
        int slice = warp * WARP_SLICES + i;
        total += slice * SLICE_COLUMNS < op.width && lane < SLICE_SUMS ? sums[slice * SLICE_SUMS + lane] : 0;
    });
    warp_sums[warp][lane] = total;
    __syncthreads();
    total = 0;
    for (int i = 0; i < (int)blockDim.x / WARP; i++)
        total += warp_sums[i][lane];
    return total * rsqrtf(__shfl_sync(ALL_LANES, total, SQUARES) / (N_STREAMS * op.width) + op.norm_eps);
}

/* Step 4, by one warp, whose lane i has m[i] scaled and shifted. Each half of it holds the whole matrix. */
DEVICE void write_mixes(const join_streams_op &op, float logit, float *mixes)
{
    constexpr int ITEMS = N_STREAMS * N_STREAMS;
    int lane = threadIdx.x;
    float mix = __shfl_sync(ALL_LANES, logit, 2 * N_STREAMS + lane % ITEMS);
    mix = exponential(mix - warp_max<N_STREAMS>(mix));
    mix = mix / warp_sum<N_STREAMS>(mix) + op.eps;
    /* The rounds are one long chain, and three shuffles at once are quicker than two in turn. */
    auto balance = [&](int apart) {
        auto other = [&](int i) { return __shfl_xor_sync(ALL_LANES, mix, i * apart); };
        float first = other(1), second = other(2), third = other(3);
        mix = __fdividef(mix, (mix + first) + (second + third) + op.eps);
    };
    for (int round = 0; round < op.n_rounds; round++) {
        if (round > 0)
            balance(1);
        balance(N_STREAMS);
    }
    if (lane < ITEMS)
        mixes[N_STREAMS + lane] = mix;
    if (lane / N_STREAMS == 1)
        mixes[lane - N_STREAMS] = 2 * sigmoid(logit);
}

/* A block takes a row, and a thread eight columns. */
static __global__ void __launch_bounds__(MAX_CUDA_STREAM_WIDTH / 8)
    join_kernel(const __grid_constant__ join_streams_op op, const float *sums)
{
    __shared__ float warp_squares[WARP];
    int64_t row = blockIdx.x;
    int column = threadIdx.x * 8, width = op.width, lane = threadIdx.x % WARP;
    int index = min(lane, (op.last ? N_STREAMS : STREAM_WEIGHTS) - 1);
    float scale = op.scale[min(index / N_STREAMS, 2)], base = op.base[index];
    float weight[8], streams[N_STREAMS][8] = {}, x[8] = {}, squares = 0;
    load8(weight, op.norm + min(column, width - 8));
    await_inputs();

    if (column < width)
        unrolled<N_STREAMS>(
            [&](int i) { load8(streams[i], op.streams + (row * N_STREAMS + i) * width + column); });
    float logit = fmaf(scale, add_slices(op, sums + row * CEIL_DIV(width, SLICE_COLUMNS) * SLICE_SUMS), base);
    float own_share = sigmoid(logit) + op.eps;
    bf16 *out = op.out + row * (op.emits_streams ? 1 + N_STREAMS : 1) * width + column;
    unrolled<N_STREAMS>([&](int stream) {
        float share = __shfl_sync(ALL_LANES, own_share, stream);
        unrolled<8>([&](int i) { x[i] = fmaf(share, streams[stream][i], x[i]); });
        if (op.emits_streams && column < width)
            store8(out + (1 + stream) * width, streams[stream]);
    });
    unrolled<8>([&](int i) { squares = fmaf(x[i], x[i], squares); });
    float inverse_size = rsqrtf(block_sum(squares, warp_squares) / width + op.norm_eps);
    unrolled<8>([&](int i) { x[i] = weight[i] * (x[i] * inverse_size); });
    if (column < width)
        store8(out, x);
    if (!op.last && threadIdx.x < WARP)
        write_mixes(op, logit, op.mixes + row * STREAM_MIXES);
}

size_t cuda_streams_scratch_bytes(int n_rows, int width)
{
    return sizeof(float) * n_rows * CEIL_DIV(width, SLICE_COLUMNS) * SLICE_SUMS;
}

void cuda_join_streams(const join_streams_op *op, float *scratch, cudaStream_t stream)
{
    int n_slices = CEIL_DIV(op->width, SLICE_COLUMNS);
    dim3 grid(n_slices, MIN(CEIL_DIV(op->n_rows, MMA_SIDE), MAX_UPDATE_BLOCKS / n_slices));
    launch(update_kernel, grid, SLICE_WARPS * WARP, 0, stream, *op, scratch);
    launch(join_kernel, op->n_rows, ROUND_UP(op->width / 8, WARP), 0, stream, *op, scratch);
}
