/* Our own matrix product: for few rows, coded weights, a stack of matrices (one a head) and experts, and
 * wherever cuBLASLt has nothing that gives the same bits.
 *
 * A block multiplies CHANNELS rows of a matrix by ROWS rows of input. Whatever the tile, each output is one
 * chain of tensor-core steps, 16 columns at a time from the first, so the tile never changes the bits.
 * Weights are the instruction's first operand, because its second can be as few as eight rows. */
#include "backend/cuda/product/loaders.cuh"

/* Lists may be read before `await_inputs`, so never from the first-level cache. */
DEVICE row_tile find_tile(const product &p, int tile_rows)
{
    int index = blockIdx.y, first = index * tile_rows;
    if (p.groups.tiles) {
        const row_tile &listed = p.groups.tiles[index];
        return {__ldcg(&listed.matrix), __ldcg(&listed.first), __ldcg(&listed.n_rows)};
    }
    if (p.groups.matrices) {
        int held = held_expert(__ldcg(&p.groups.matrices[index]), p.groups.first_matrix, p.weights.count);
        return {held, index, held >= 0};
    }
    return {(int)blockIdx.z, first, min(tile_rows, p.op.n_rows - first)};
}

/* The barrier says both that a stage has arrived and that the one before it is free. */
template <typename T> DEVICE void load_stages(const product &p, const row_tile &tile, uint32_t shared)
{
    /* Weights are settled (see weights.cu), so they start to arrive while the input is still being made. */
    auto weights = weight_loader<T>(p, tile, shared);
    auto inputs = input_loader<T>(p, tile, shared);
#pragma unroll 1
    for (int step = 0; step < T::STAGES - 1; step++)
        weights.copy(step);
    if (!p.op.independent)
        await_inputs();
#pragma unroll 1
    for (int step = 0; step < T::STAGES - 1; step++) {
        inputs.copy(step);
        copy_commit();
    }
    for (int step = 0; step * T::DEPTH < p.weights.n_in; step++) {
        copy_wait<T::STAGES - 2>();
        if (T::BY_GROUPS)
            publish_to_groups();
        meet(0, T::THREADS);
        weights.copy(step + T::STAGES - 1);
        inputs.copy(step + T::STAGES - 1);
        copy_commit();
    }
    await_inputs(); /* Whatever follows relies on everything before. */
}

/* `sums` is [ROWS, T::SUM_STRIDE] in shared memory. */
template <typename T> DEVICE void write_output(const product &p, const row_tile &tile, const float *sums)
{
    int span = T::CHANNELS >> halving(p), width = p.weights.n_out >> halving(p), pieces = span / 8;
    for (int i = threadIdx.x; i < tile.n_rows * pieces; i += T::WARPS * WARP) {
        int in_tile = i % pieces * 8, channel = blockIdx.x * span + in_tile;
        if (channel >= width)
            continue;
        const float *from = sums + i / pieces * T::SUM_STRIDE + in_tile;
        int64_t row = output_row(p, tile, i / pieces),
                at = row * p.op.out_stride + blockIdx.z * p.op.out_step + channel;
        float x[8], up[8];
        load8(x, from);
        if (p.op.activated) {
            load8(up, from + span);
            for (int j = 0; j < 8; j++) {
                float2 rounded = unpack_bf16(pack_bf16(x[j], up[j]));
                x[j] = swiglu(rounded.x, rounded.y, p.op.limit);
            }
            store8(p.op.activated + row * width + channel, x);
        } else if (p.op.f32_out) {
            store8((float *)p.op.out + at, x);
        } else {
            store8((bf16 *)p.op.out + at, x);
        }
    }
}

template <typename T> DEVICE void multiply_stages(const product &p, const row_tile &tile, float *stages)
{
    tile_sums<T> sums; /* The loaders wait for earlier kernels on its behalf. */
    for (int step = 0; step * T::DEPTH < p.weights.n_in; step++) {
        meet(0, T::THREADS);
        sums.add(reinterpret_cast<const char *>(stages) + step % T::STAGES * T::STAGE_BYTES);
    }
    meet(1, T::WARPS * WARP);
    sums.store(stages);
    meet(1, T::WARPS * WARP);
    write_output<T>(p, tile, stages);
}

template <typename T>
static __global__ void __launch_bounds__(T::THREADS, T::RESIDENT)
    product_kernel(const __grid_constant__ product p)
{
    extern __shared__ __align__(1024) float stages[];
    if (p.groups.just_listed)
        await_inputs();
    row_tile tile = find_tile(p, T::ROWS);
    if (tile.n_rows == 0)
        await_inputs();
    else if (warp_index() >= T::WARPS)
        load_stages<T>(p, tile, shared_address(stages));
    else
        multiply_stages<T>(p, tile, stages);
}

constexpr int SLIM_ROWS = 8, MIDDLE_ROWS = 64;

/* With few rows, stages are deep, so that barriers are rare. */
struct bf16_tiles {
    using slim = tile_shape<SLIM_ROWS, 32, 256, 4, 2, 1>;
    using low = tile_shape<MIN_TILE_ROWS, 32, 256, 4, 4, 2>;
    using middle = tile_shape<MIDDLE_ROWS, 64, 64, 6, 4, 2>;
    using tall = tile_shape<TALL_TILE_ROWS, 128, 64, 3, 8, 2>;
};

struct e4m3_tiles {
    using slim = tile_shape<SLIM_ROWS, 32, 256, 4, 4, 1, DTYPE_E4M3>;
    using low = tile_shape<MIN_TILE_ROWS, 32, 256, 4, 4, 1, DTYPE_E4M3>;
    using middle = tile_shape<MIDDLE_ROWS, 64, 128, 3, 4, 1, DTYPE_E4M3>;
    using tall = tile_shape<TALL_TILE_ROWS, 128, 64, 3, 8, 1, DTYPE_E4M3>;
};

/* Twice the weights arrive in the same time, so no instruction can be left half empty. */
struct e2m1_tiles {
    using slim = tile_shape<SLIM_ROWS, 64, 256, 4, 4, 1, DTYPE_E2M1>;
    using low = tile_shape<MIN_TILE_ROWS, 64, 256, 4, 4, 1, DTYPE_E2M1>;
    using middle = tile_shape<MIDDLE_ROWS, 64, 128, 4, 4, 1, DTYPE_E2M1>;
    using tall = tile_shape<TALL_TILE_ROWS, 128, 64, 4, 8, 1, DTYPE_E2M1>;
};

template <typename T>
static void launch_tiles(const product &p, int n_tiles, int n_matrices, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(p.weights.n_out, T::CHANNELS), n_tiles, n_matrices);
    /* Blocks that start early crowd onto the processors that came free first. When there is one for each,
     * asking for over half of its shared memory keeps them apart. */
    bool alone = T::ROWS <= MIN_TILE_ROWS && device_has_warp_groups() &&
                 (int)(grid.x * grid.y * grid.z) <= cuda_attribute(cudaDevAttrMultiProcessorCount);
    launch(product_kernel<T>, grid, T::THREADS, alone ? 115 * 1024 : T::BYTES, stream, p);
}

template <typename Tiles> static auto tile_among(int tile_rows)
{
    return tile_rows == SLIM_ROWS       ? launch_tiles<typename Tiles::slim>
           : tile_rows == MIN_TILE_ROWS ? launch_tiles<typename Tiles::low>
           : tile_rows == MIDDLE_ROWS   ? launch_tiles<typename Tiles::middle>
                                        : launch_tiles<typename Tiles::tall>;
}

static auto choose_tile(const matrix &m, int tile_rows)
{
    if (matrix_type_is_coded(m.type))
        return m.type == DTYPE_E4M3 ? tile_among<e4m3_tiles>(tile_rows) : tile_among<e2m1_tiles>(tile_rows);
    return tile_among<bf16_tiles>(tile_rows);
}

int cuda_tile_rows(int rows_per_matrix)
{
    return rows_per_matrix <= MIN_TILE_ROWS ? MIN_TILE_ROWS
           : rows_per_matrix <= MIDDLE_ROWS ? MIDDLE_ROWS
                                            : TALL_TILE_ROWS;
}

bool cuda_product_is_fastest(const matmul_op *op)
{
    if (matrix_type_is_coded(op->weights->type))
        return op->n_rows <= TALL_TILE_ROWS;
    return op->n_rows <= MIN_TILE_ROWS && device_has_warp_groups();
}

void cuda_product(const matmul_op *op, cudaStream_t stream)
{
    const matrix &m = *op->weights;
    int tile_rows = op->n_rows <= SLIM_ROWS ? SLIM_ROWS : cuda_tile_rows(op->n_rows);
    choose_tile(m, tile_rows)({m, *op, {}}, CEIL_DIV(op->n_rows, tile_rows), m.count, stream);
}

void cuda_grouped_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream)
{
    const matrix &m = *op->weights;
    if (cuda_wide_product_takes(op, groups))
        return cuda_wide_product(op, groups, stream);
    choose_tile(m, groups->matrices ? SLIM_ROWS : groups->tile_rows)({m, *op, *groups}, groups->n_tiles, 1,
                                                                     stream);
}
