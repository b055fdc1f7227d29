/* Our own matrix product: for a stack of matrices (one a head), for experts, and for single matrices when
 * cuBLASLt has nothing that gives the same bits.
 *
 * A block multiplies CHANNELS rows of a matrix by ROWS rows of input. Whatever the tile, each output is one
 * chain of tensor-core steps, 16 columns at a time from the first, so the tile never changes the bits.
 * Weights are the instruction's first operand, because its second can be as few as eight rows. */
#include "backend/cuda/device.cuh"
#include "backend/cuda/kernels.h"
#include "backend/cuda/product_tile.cuh"

struct product {
    matrix weights;
    matmul_op op;
    row_groups groups; /* all zeros when every row meets every matrix */
};

DEVICE int output_row(const product &p, const row_tile &tile, int i)
{
    return p.groups.rows ? p.groups.rows[tile.first + i] : tile.first + i;
}

/* The 16-byte pieces that one thread copies into every stage. */
template <typename T> struct tile_loader {
    static constexpr int PASS = T::THREADS / 8; /* lines that the block copies at once */
    const bf16 *weights[T::CHANNELS / PASS], *inputs[T::ROWS / PASS]; /* NULL past the edge */
    const bf16 *anywhere;
    int n_columns; /* from this thread's first */
    uint32_t to;

    __device__ tile_loader(const product &p, const row_tile &tile, uint32_t shared)
    {
        int line = threadIdx.x / 8, piece = threadIdx.x % 8, n_in = p.weights.n_in, n_out = p.weights.n_out;
        anywhere = (const bf16 *)p.weights.data;
        n_columns = n_in - piece * 8;
        to = shared + piece_offset(line, piece);
        /* With swiglu, the first half of the tile is gates and the second is their partners. */
        int span = p.groups.swiglu ? T::CHANNELS / 2 : T::CHANNELS,
            width = p.groups.swiglu ? n_out / 2 : n_out;
#pragma unroll
        for (int i = 0; i < T::CHANNELS / PASS; i++) {
            int in_tile = line + i * PASS, half = in_tile >= span;
            int channel = blockIdx.x * span + in_tile - half * span;
            int64_t row = (int64_t)tile.matrix * n_out + half * width + channel;
            weights[i] = channel < width ? anywhere + row * n_in + piece * 8 : nullptr;
        }
#pragma unroll
        for (int i = 0; i < T::ROWS / PASS; i++) {
            inputs[i] = nullptr;
            if (line + i * PASS < tile.n_rows) {
                int64_t row = output_row(p, tile, line + i * PASS) / max(p.groups.outputs_per_input, 1);
                inputs[i] = p.op.in + row * p.op.in_stride + blockIdx.z * p.op.in_step + piece * 8;
            }
        }
    }

    template <int N> __device__ void copy(const bf16 *const (&lines)[N], int first_line, int step) const
    {
        if (step * T::DEPTH >= n_columns + (int)threadIdx.x % 8 * 8)
            return;
        uint32_t stage = to + step % T::STAGES * T::STAGE_BYTES + first_line * LINE_BYTES;
#pragma unroll
        for (int i = 0; i < N; i++)
#pragma unroll
            for (int panel = 0; panel < T::PANELS; panel++) {
                int column = step * T::DEPTH + panel * LINE_ITEMS;
                bool present = lines[i] && column < n_columns;
                copy_async(stage + panel * T::PANEL_BYTES + i * PASS * LINE_BYTES,
                           present ? lines[i] + column : anywhere, present);
            }
    }

    __device__ void copy_weights(int step) const
    {
        copy(weights, 0, step);
    }

    __device__ void copy_inputs(int step) const
    {
        copy(inputs, T::CHANNELS, step);
        copy_commit();
    }
};

/* `sums` is [ROWS, T::SUM_STRIDE] in shared memory. */
template <typename T> DEVICE void write_output(const product &p, const row_tile &tile, const float *sums)
{
    int halved = p.groups.swiglu, span = T::CHANNELS >> halved, width = p.weights.n_out >> halved;
    int pieces = span / 8, in_tile = threadIdx.x % pieces * 8, channel = blockIdx.x * span + in_tile;
    if (channel >= width)
        return;
#pragma unroll 4
    for (int i = threadIdx.x / pieces; i < tile.n_rows; i += T::THREADS / pieces) {
        float x[8], up[8];
        load8(x, sums + i * T::SUM_STRIDE + in_tile);
        if (halved) {
            load8(up, sums + i * T::SUM_STRIDE + span + in_tile);
            for (int j = 0; j < 8; j++)
                x[j] = swiglu(x[j], up[j]);
        }
        int64_t at = (int64_t)output_row(p, tile, i) * p.op.out_stride + blockIdx.z * p.op.out_step + channel;
        if (p.op.f32_out)
            store8((float *)p.op.out + at, x);
        else
            store8((bf16 *)p.op.out + at, x);
    }
}

/* Before Hopper, shared memory holds only one tall tile, which may then have all the registers. */
template <typename T>
static __global__ void __launch_bounds__(T::THREADS, HAS_WARP_GROUPS ? 2 : 1)
    product_kernel(const __grid_constant__ product p)
{
    extern __shared__ __align__(1024) float stages[];
    uint32_t shared = shared_address(stages);
    int first = blockIdx.y * T::ROWS;
    row_tile tile = {(int)blockIdx.z, first, min(T::ROWS, p.op.n_rows - first)};
    if (p.groups.tiles) {
        await_inputs();
        tile = p.groups.tiles[blockIdx.y];
        if (tile.n_rows == 0)
            return;
    }

    /* Weights are settled (see weights.cu), so they start to arrive while the input is still being made. */
    tile_loader<T> loader(p, tile, shared);
    for (int step = 0; step < T::STAGES - 1; step++)
        loader.copy_weights(step);
    if (!p.groups.tiles)
        await_inputs();
    for (int step = 0; step < T::STAGES - 1; step++)
        loader.copy_inputs(step);

    tile_sums<T> sums;
    for (int step = 0; step * T::DEPTH < p.weights.n_in; step++) {
        copy_wait<T::STAGES - 2>();
        sums.add(shared + step % T::STAGES * T::STAGE_BYTES, [&] {
            loader.copy_weights(step + T::STAGES - 1);
            loader.copy_inputs(step + T::STAGES - 1);
        });
    }
    __syncthreads();
    sums.store(stages);
    __syncthreads();
    write_output<T>(p, tile, stages);
}

using short_tile = tile_shape<MIN_TILE_ROWS, 32, 128, 4, 4>;
using middle_tile = tile_shape<64, 64, 64, 4, 4>;
using tall_tile = tile_shape<128, 128, 64, 3, 8>;

template <typename T>
static void launch_tiles(const product &p, int n_tiles, int n_matrices, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(p.weights.n_out, T::CHANNELS), n_tiles, n_matrices);
    launch(product_kernel<T>, grid, T::THREADS, T::STAGES * T::STAGE_BYTES, stream, p);
}

static void launch_product(const product &p, int tile_rows, int n_tiles, int n_matrices, cudaStream_t stream)
{
    if (tile_rows == short_tile::ROWS)
        launch_tiles<short_tile>(p, n_tiles, n_matrices, stream);
    else if (tile_rows == middle_tile::ROWS)
        launch_tiles<middle_tile>(p, n_tiles, n_matrices, stream);
    else
        launch_tiles<tall_tile>(p, n_tiles, n_matrices, stream);
}

int cuda_tile_rows(int rows_per_matrix)
{
    if (rows_per_matrix <= short_tile::ROWS)
        return short_tile::ROWS;
    return rows_per_matrix <= middle_tile::ROWS ? middle_tile::ROWS : tall_tile::ROWS;
}

void cuda_product(const matmul_op *op, cudaStream_t stream)
{
    int tile_rows = cuda_tile_rows(op->n_rows);
    launch_product({*op->weights, *op, {}}, tile_rows, CEIL_DIV(op->n_rows, tile_rows), op->weights->count,
                   stream);
}

void cuda_grouped_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream)
{
    launch_product({*op->weights, *op, *groups}, groups->tile_rows, groups->n_tiles, 1, stream);
}
