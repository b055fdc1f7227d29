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

/* The row of the stack that a channel of the tile reads, or -1 past the edge. With swiglu, the first half of
 * the tile is gates and the second is their partners. */
template <typename T> DEVICE int64_t weight_row(const product &p, const row_tile &tile, int in_tile)
{
    int span = T::CHANNELS >> p.groups.swiglu, width = p.weights.n_out >> p.groups.swiglu;
    int half = in_tile >= span, channel = blockIdx.x * span + in_tile - half * span;
    return channel < width ? (int64_t)tile.matrix * p.weights.n_out + half * width + channel : -1;
}

/* The 16-byte pieces that one thread copies into every stage, of N_LINES lines of BF16 from AT on. */
template <typename T, int N_LINES, int AT> struct line_loader {
    static constexpr int PASS = T::THREADS / 8; /* lines that the block copies at once */
    const bf16 *lines[N_LINES / PASS];          /* NULL past the edge */
    const void *anywhere;
    int n_columns; /* from this thread's first */
    uint32_t to;

    template <typename Line> __device__ line_loader(const product &p, uint32_t shared, Line line_at)
    {
        int line = threadIdx.x / 8, piece = threadIdx.x % 8;
        anywhere = p.weights.data;
        n_columns = p.weights.n_in - piece * 8;
        to = shared + AT + piece_offset(line, piece);
        unrolled<N_LINES / PASS>([&](int i) {
            const bf16 *start = line_at(line + i * PASS);
            lines[i] = start ? start + piece * 8 : nullptr;
        });
    }

    __device__ void copy(int step) const
    {
        if (step * T::DEPTH >= n_columns + (int)threadIdx.x % 8 * 8)
            return;
        uint32_t stage = to + step % T::STAGES * T::STAGE_BYTES;
        unrolled<N_LINES / PASS, T::PANELS>([&](int i, int panel) {
            int column = step * T::DEPTH + panel * LINE_ITEMS;
            bool present = lines[i] && column < n_columns;
            copy_async(stage + panel * T::PANEL_BYTES + i * PASS * LINE_BYTES,
                       present ? lines[i] + column : anywhere, present);
        });
    }
};

/* The same for coded weights, of which a warp copies whole groups. */
template <typename T> struct code_loader {
    static constexpr int N_GROUPS = T::CHANNELS / GROUP_ROWS / T::WARPS;
    coded_matrix from;
    int64_t first_units[N_GROUPS]; /* negative past the edge */
    uint32_t to;

    __device__ code_loader(const product &p, const row_tile &tile, uint32_t shared)
        : from(p.weights), to(shared)
    {
        unrolled<N_GROUPS>([&](int i) {
            int64_t row = weight_row<T>(p, tile, group_of(i) * GROUP_ROWS);
            first_units[i] = row < 0 ? -1 : row / GROUP_ROWS * from.n_panels;
        });
    }

    DEVICE int group_of(int i)
    {
        return threadIdx.x / WARP + i * T::WARPS;
    }

    __device__ void copy(int step) const
    {
        int lane = threadIdx.x % WARP, n_left = from.n_panels - step * T::PANELS;
        if (n_left <= 0)
            return;
        uint32_t stage = to + step % T::STAGES * T::STAGE_BYTES;
        unrolled<N_GROUPS>([&](int i) {
            int n_present = first_units[i] < 0 ? 0 : n_left;
            int64_t unit = max(first_units[i], (int64_t)0) + step * T::PANELS;
            const uint4 *codes = from.codes + unit * WARP + lane;
            unrolled<T::PANELS>([&](int panel) {
                copy_async(stage + panel * T::PANEL_BYTES + group_of(i) * GROUP_PANEL_BYTES + lane * 16,
                           codes + (panel < n_left ? panel * WARP : 0), panel < n_present);
            });
            if (lane < T::PANELS)
                copy_word_async(stage + lane * T::PANEL_BYTES + T::SCALES_AT + group_of(i) * 4,
                                from.scales + unit + (lane < n_left ? lane : 0), lane < n_present);
        });
    }
};

template <typename T> DEVICE auto weight_loader(const product &p, const row_tile &tile, uint32_t shared)
{
    if constexpr (T::CODED)
        return code_loader<T>(p, tile, shared);
    else
        return line_loader<T, T::CHANNELS, 0>(p, shared, [&](int line) {
            int64_t row = weight_row<T>(p, tile, line);
            return row < 0 ? nullptr : (const bf16 *)p.weights.data + row * p.weights.n_in;
        });
}

template <typename T> DEVICE auto input_loader(const product &p, const row_tile &tile, uint32_t shared)
{
    return line_loader<T, T::ROWS, T::INPUTS_AT>(p, shared, [&](int line) -> const bf16 * {
        if (line >= tile.n_rows)
            return nullptr;
        int64_t row = output_row(p, tile, line) / max(p.groups.outputs_per_input, 1);
        return p.op.in + row * p.op.in_stride + blockIdx.z * p.op.in_step;
    });
}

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
    auto weights = weight_loader<T>(p, tile, shared);
    auto inputs = input_loader<T>(p, tile, shared);
    for (int step = 0; step < T::STAGES - 1; step++)
        weights.copy(step);
    if (!p.groups.tiles)
        await_inputs();
    for (int step = 0; step < T::STAGES - 1; step++) {
        inputs.copy(step);
        copy_commit();
    }

    tile_sums<T> sums;
    for (int step = 0; step * T::DEPTH < p.weights.n_in; step++) {
        copy_wait<T::STAGES - 2>();
        sums.add(reinterpret_cast<const char *>(stages) + step % T::STAGES * T::STAGE_BYTES, [&] {
            weights.copy(step + T::STAGES - 1);
            inputs.copy(step + T::STAGES - 1);
            copy_commit();
        });
    }
    __syncthreads();
    sums.store(stages);
    __syncthreads();
    write_output<T>(p, tile, stages);
}

constexpr int SLIM_ROWS = 8, MIDDLE_ROWS = 64, TALL_ROWS = 128;

struct bf16_tiles {
    using slim = tile_shape<SLIM_ROWS, 32, 128, 5, 2, 1>;
    using low = tile_shape<MIN_TILE_ROWS, 32, 128, 4, 4, 2>;
    using middle = tile_shape<MIDDLE_ROWS, 64, 64, 4, 4, 2>;
    using tall = tile_shape<TALL_ROWS, 128, 64, 3, 8, 2>;
};

/* Warps that share a channel would each decode it. */
struct coded_tiles {
    using slim = tile_shape<SLIM_ROWS, 32, 256, 5, 2, 1, true>;
    using low = tile_shape<MIN_TILE_ROWS, 32, 256, 4, 2, 1, true>;
    using middle = tile_shape<MIDDLE_ROWS, 64, 128, 3, 8, 2, true>;
    using tall = tile_shape<TALL_ROWS, 128, 64, 3, 8, 1, true>;
};

template <typename T>
static void launch_tiles(const product &p, int n_tiles, int n_matrices, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(p.weights.n_out, T::CHANNELS), n_tiles, n_matrices);
    launch(product_kernel<T>, grid, T::THREADS, T::STAGES * T::STAGE_BYTES, stream, p);
}

template <typename Tiles>
static void launch_height(const product &p, int tile_rows, int n_tiles, int n_matrices, cudaStream_t stream)
{
    if (tile_rows == SLIM_ROWS)
        launch_tiles<typename Tiles::slim>(p, n_tiles, n_matrices, stream);
    else if (tile_rows == MIN_TILE_ROWS)
        launch_tiles<typename Tiles::low>(p, n_tiles, n_matrices, stream);
    else if (tile_rows == MIDDLE_ROWS)
        launch_tiles<typename Tiles::middle>(p, n_tiles, n_matrices, stream);
    else
        launch_tiles<typename Tiles::tall>(p, n_tiles, n_matrices, stream);
}

static void launch_product(const product &p, int tile_rows, int n_tiles, int n_matrices, cudaStream_t stream)
{
    (p.weights.type == DTYPE_E4M3 ? launch_height<coded_tiles>
                                  : launch_height<bf16_tiles>)(p, tile_rows, n_tiles, n_matrices, stream);
}

int cuda_tile_rows(int rows_per_matrix)
{
    return rows_per_matrix <= MIN_TILE_ROWS ? MIN_TILE_ROWS
           : rows_per_matrix <= MIDDLE_ROWS ? MIDDLE_ROWS
                                            : TALL_ROWS;
}

void cuda_product(const matmul_op *op, cudaStream_t stream)
{
    int tile_rows = op->n_rows <= SLIM_ROWS ? SLIM_ROWS : cuda_tile_rows(op->n_rows);
    launch_product({*op->weights, *op, {}}, tile_rows, CEIL_DIV(op->n_rows, tile_rows), op->weights->count,
                   stream);
}

void cuda_grouped_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream)
{
    launch_product({*op->weights, *op, *groups}, groups->tile_rows, groups->n_tiles, 1, stream);
}
