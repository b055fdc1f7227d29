/* The residual of several streams, in two kernels.
 *
 * The first cuts the columns into slices at fixed places, so that even one row spreads its weights over the
 * GPU. It updates a slice of the streams and leaves their products with it. The second adds up a row's slices
 * in order, and makes the output and the next mixes. */
#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/coding.cuh"

constexpr int SLICE_WARPS = 4, WARP_COLUMNS = 32, SLICE_COLUMNS = SLICE_WARPS * WARP_COLUMNS, STEP_ROWS = 8;
constexpr int WEIGHT_TILES = STREAM_WEIGHTS / 8;
constexpr int SQUARES = STREAM_WEIGHTS,
              SLICE_SUMS = SQUARES + 1; /* The sum of squares follows the products. */
constexpr int RESIDENT_BLOCKS = 3, STEPS_AHEAD = 2;

static_assert(N_STREAMS == 4 && STREAM_WEIGHTS % 8 == 0 && SLICE_SUMS <= WARP);

DEVICE uint4 load_bits(const bf16 *from)
{
    return *reinterpret_cast<const uint4 *>(from);
}

DEVICE uint32_t word_of(const uint4 &words, int i)
{
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

/* Step 1, for eight columns of a row. */
DEVICE void update_streams(const join_streams_op &op, int64_t row, int column, uint32_t (&x)[N_STREAMS][4])
{
    const bf16 *from = op.first ? op.seeds + (row * (1 + N_STREAMS) + 1) * op.width + column
                                : op.streams + row * N_STREAMS * op.width + column;
    uint4 in = load_bits(op.in + row * op.width + column), before[N_STREAMS];
    unrolled<N_STREAMS>(
        [&](int i) { before[i] = !op.first || op.seeds ? load_bits(from + i * op.width) : uint4{}; });
    float4 mixes[1 + N_STREAMS] = {{1, 1, 1, 1}, {1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
    if (!op.first)
        unrolled<1 + N_STREAMS>(
            [&](int i) { mixes[i] = reinterpret_cast<const float4 *>(op.mixes + row * STREAM_MIXES)[i]; });
    unrolled<4>([&](int word) {
        float2 sums[N_STREAMS] = {};
        unrolled<1 + N_STREAMS>([&](int i) {
            float2 pair = unpack_bf16(word_of(i ? before[i - 1] : in, word));
            float mix[] = {mixes[i].x, mixes[i].y, mixes[i].z, mixes[i].w};
            unrolled<N_STREAMS>([&](int to) {
                sums[to] = {fmaf(mix[to], pair.x, sums[to].x), fmaf(mix[to], pair.y, sums[to].y)};
            });
        });
        unrolled<N_STREAMS>([&](int to) { x[to][word] = pack_bf16(sums[to].x, sums[to].y); });
    });
    unrolled<N_STREAMS>([&](int to) {
        *reinterpret_cast<uint4 *>(op.streams + (row * N_STREAMS + to) * op.width +
                                   column) = {x[to][0], x[to][1], x[to][2], x[to][3]};
    });
}

/* A warp's 32 columns of each stream. A lane has eight of them, of weights and rows alike. Each F32 weight is
 * the sum of two in BF16, which are the upper and the lower half of the tensor cores' left operand. */
struct slice_step {
    const join_streams_op &op;
    int column;
    uint32_t weights[WEIGHT_TILES][N_STREAMS][2][4];

    __device__ __forceinline__ void load_weights()
    {
        float loaded[WEIGHT_TILES][N_STREAMS][8] = {};
        unrolled<WEIGHT_TILES, N_STREAMS>([&](int tile, int stream) {
            int64_t index = tile * 8 + lane_row();
            if (column < op.width && index < (op.last ? N_STREAMS : STREAM_WEIGHTS))
                load8(loaded[tile][stream], op.project + (index * N_STREAMS + stream) * op.width + column);
        });
        unrolled<WEIGHT_TILES, N_STREAMS>([&](int tile, int stream) {
            unrolled<4>([&](int word) {
                const float *pair = loaded[tile][stream] + 2 * word;
                uint32_t *parts = weights[tile][stream][word / 2] + word % 2 * 2;
                parts[0] = pack_bf16(pair[0], pair[1]);
                float2 high = unpack_bf16(parts[0]);
                parts[1] = pack_bf16(pair[0] - high.x, pair[1] - high.y);
            });
        });
    }

    /* Registers are full of weights, so the rows ahead wait in the L2 cache. */
    __device__ __forceinline__ void prefetch(int64_t row) const
    {
        if (row >= op.n_rows || column >= op.width)
            return;
        prefetch_line(op.in + row * op.width + column);
        if (!op.first)
            unrolled<N_STREAMS>(
                [&](int i) { prefetch_line(op.streams + (row * N_STREAMS + i) * op.width + column); });
    }

    __device__ __forceinline__ void run(int row, float (&sums)[STEP_ROWS][SLICE_SUMS]) const
    {
        uint32_t x[N_STREAMS][4] = {};
        if (row < op.n_rows && column < op.width)
            update_streams(op, row, column, x);
        float products[WEIGHT_TILES][4] = {}, squares[4] = {}; /* The squares are a product's diagonal. */
        unrolled<N_STREAMS, 2>([&](int stream, int step) {
            uint32_t low = x[stream][2 * step], high = x[stream][2 * step + 1];
            unrolled<WEIGHT_TILES>(
                [&](int tile) { mma_bf16(products[tile], weights[tile][stream][step], low, high); });
            mma_bf16(squares, {low, 0, high, 0}, low, high);
        });
        unrolled<2>([&](int i) {
            float *to = sums[lane_column() + i];
            unrolled<WEIGHT_TILES>(
                [&](int tile) { to[tile * 8 + lane_row()] = products[tile][i] + products[tile][2 + i]; });
            if (lane_row() == lane_column() + i)
                to[SQUARES] = squares[i];
        });
    }
};

/* The grid is slices by shares of the rows. `sums` is [n_rows, slices, SLICE_SUMS]. */
static __global__ void __launch_bounds__(SLICE_WARPS *WARP, RESIDENT_BLOCKS)
    update_kernel(const __grid_constant__ join_streams_op op, float *sums)
{
    __shared__ float warp_sums[2][SLICE_WARPS][STEP_ROWS][SLICE_SUMS];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, apart = gridDim.y * STEP_ROWS;
    slice_step step = {op, (int)blockIdx.x * SLICE_COLUMNS + warp * WARP_COLUMNS + lane % 4 * 8};
    step.load_weights();
    await_inputs();
    step.prefetch(blockIdx.y * STEP_ROWS + lane_row() + apart);
    for (int first = blockIdx.y * STEP_ROWS, turn = 0; first < op.n_rows; first += apart, turn ^= 1) {
        step.prefetch(first + lane_row() + STEPS_AHEAD * apart);
        step.run(first + lane_row(), warp_sums[turn][warp]);
        __syncthreads();
        for (int row = warp; row < min(STEP_ROWS, op.n_rows - first) && lane < SLICE_SUMS;
             row += SLICE_WARPS) {
            float total = 0;
            unrolled<SLICE_WARPS>([&](int i) { total += warp_sums[turn][i][row][lane]; });
            sums[((size_t)(first + row) * gridDim.x + blockIdx.x) * SLICE_SUMS + lane] = total;
        }
    }
}

/* A thread of the second kernel takes two runs of eight columns, and a last warp makes the mixes meanwhile.
 */
constexpr int RUNS = 2, JOIN_COLUMNS = WARP * RUNS * 8,
              MAX_JOIN_WARPS = MAX_CUDA_STREAM_WIDTH / JOIN_COLUMNS + 1;
enum { SQUARES_ADDED = 1 }; /* a barrier */

/* Step 2. Lane i of every warp gets m[i]. */
DEVICE float add_slices(const join_streams_op &op, const float *sums)
{
    constexpr int WARP_SLICES = JOIN_COLUMNS / SLICE_COLUMNS; /* A warp adds up those of its own columns. */
    __shared__ float warp_sums[MAX_JOIN_WARPS][WARP];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    float total = 0;
    unrolled<WARP_SLICES>([&](int i) {
        int slice = warp * WARP_SLICES + i;
        total += slice * SLICE_COLUMNS < op.width && lane < SLICE_SUMS ? sums[slice * SLICE_SUMS + lane] : 0;
    });
    warp_sums[warp][lane] = total;
    __syncthreads();
    total = 0;
    for (int i = 0; i < (int)blockDim.x / WARP - 1; i++)
        total += warp_sums[i][lane];
    return total * rsqrtf(__shfl_sync(ALL_LANES, total, SQUARES) / (N_STREAMS * op.width) + op.norm_eps);
}

/* Step 4, by one warp, whose lane i has m[i] scaled and shifted. Each half of it holds the whole matrix. */
DEVICE void write_mixes(const join_streams_op &op, float logit, float *mixes)
{
    constexpr int ITEMS = N_STREAMS * N_STREAMS;
    int lane = threadIdx.x % WARP;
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

/* A block takes a row. The last rows come first, since they may still be in the L2 cache. */
static __global__ void __launch_bounds__(MAX_JOIN_WARPS *WARP, 2)
    join_kernel(const __grid_constant__ join_streams_op op, const float *sums)
{
    __shared__ float warp_squares[MAX_JOIN_WARPS];
    int64_t row = gridDim.x - 1 - blockIdx.x;
    int width = op.width, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP,
        n_warps = blockDim.x / WARP - 1;
    auto column_of = [&](int run) { return warp * JOIN_COLUMNS + (run * WARP + lane) * 8; };
    int index = min(lane, (op.last ? N_STREAMS : STREAM_WEIGHTS) - 1);
    float scale = op.scale[min(index / N_STREAMS, 2)], base = op.base[index];
    unrolled<RUNS>([&](int run) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(op.norm + min(column_of(run), width - 8)));
    });
    await_inputs();

    uint4 streams[RUNS][N_STREAMS] = {};
    unrolled<RUNS, N_STREAMS>([&](int run, int i) {
        if (column_of(run) < width)
            streams[run][i] = __ldcg(
                reinterpret_cast<const uint4 *>(op.streams + (row * N_STREAMS + i) * width + column_of(run)));
    });
    float logit = fmaf(scale, add_slices(op, sums + row * CEIL_DIV(width, SLICE_COLUMNS) * SLICE_SUMS), base);
    if (warp == n_warps) {
        if (!op.last)
            write_mixes(op, logit, op.mixes + row * STREAM_MIXES);
        return;
    }
    float own_share = sigmoid(logit) + op.eps, x[RUNS][8] = {}, squares = 0;
    bf16 *out = op.out + row * (op.emits_streams ? 1 + N_STREAMS : 1) * width;
    unrolled<RUNS, N_STREAMS>([&](int run, int stream) {
        float share = __shfl_sync(ALL_LANES, own_share, stream), items[8];
        unpack8(items, streams[run][stream]);
        unrolled<8>([&](int i) { x[run][i] = fmaf(share, items[i], x[run][i]); });
        if (op.emits_streams && column_of(run) < width)
            *reinterpret_cast<uint4 *>(out + (1 + stream) * width + column_of(run)) = streams[run][stream];
    });
    unrolled<RUNS, 8>([&](int run, int i) { squares = fmaf(x[run][i], x[run][i], squares); });
    squares = warp_sum(squares);
    if (lane == 0)
        warp_squares[warp] = squares;
    meet(SQUARES_ADDED, n_warps * WARP);
    float inverse_size = rsqrtf(warp_sum(lane < n_warps ? warp_squares[lane] : 0) / width + op.norm_eps);
    unrolled<RUNS>([&](int run) {
        float weight[8];
        load8(weight, op.norm + min(column_of(run), width - 8));
        unrolled<8>([&](int i) { x[run][i] = weight[i] * (x[run][i] * inverse_size); });
        if (column_of(run) >= width)
            return;
        store8(out + column_of(run), x[run]);
        if (op.coded.codes)
            store8_coded(op.coded, row, column_of(run), pack8(x[run]));
    });
}

size_t cuda_streams_scratch_bytes(int n_rows, int width)
{
    return sizeof(float) * n_rows * CEIL_DIV(width, SLICE_COLUMNS) * SLICE_SUMS;
}

void cuda_join_streams(const join_streams_op *op, float *scratch, cudaStream_t stream)
{
    int n_slices = CEIL_DIV(op->width, SLICE_COLUMNS);
    int n_shares = MAX(1, RESIDENT_BLOCKS * cuda_attribute(cudaDevAttrMultiProcessorCount) / n_slices);
    launch(update_kernel, dim3(n_slices, MIN(CEIL_DIV(op->n_rows, STEP_ROWS), n_shares)), SLICE_WARPS * WARP,
           0, stream, *op, scratch);
    launch(join_kernel, op->n_rows, (CEIL_DIV(op->width, JOIN_COLUMNS) + 1) * WARP, 0, stream, *op, scratch);
}
