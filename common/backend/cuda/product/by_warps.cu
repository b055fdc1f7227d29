/* The product that any GPU can run, with `cp.async` and `mma`. Hopper uses it for few rows of BF16.
 *
 * A block multiplies CHANNELS rows of a matrix by ROWS rows of input. Weights are the instruction's first
 * operand, because its second can be as few as eight rows. */
#include "backend/cuda/product/tile.cuh"

/* One thread's 16-byte pieces of N_LINES lines in each of N_PANELS, which lie from AT on in a stage. Lines
 * past the tile's edge are left as they are, since they reach only sums that nobody reads. Columns past the
 * matrix's edge become zeros. */
template <int N_LINES, int N_PANELS, int AT> struct line_loader {
    static constexpr int PASS = LOADER_THREADS / 8, N_PASSES = CEIL_DIV(N_LINES, PASS);
    const char *lines[N_PASSES]; /* NULL past the edge */
    int n_bytes, line = threadIdx.x % LOADER_THREADS / 8, piece = threadIdx.x % 8;

    template <typename Line> __device__ line_loader(int row_bytes, Line line_at) : n_bytes(row_bytes)
    {
        unrolled<N_PASSES>(
            [&](int i) { lines[i] = line + i * PASS < N_LINES ? line_at(line + i * PASS) : nullptr; });
    }

    __device__ void copy(uint32_t stage, int step) const
    {
        uint32_t to = stage + AT + piece_offset(line, piece);
        unrolled<N_PASSES, N_PANELS>([&](int i, int panel) {
            int at = (step * N_PANELS + panel) * LINE_BYTES + piece * 16;
            if (lines[i])
                copy_async(to + (panel * N_LINES + i * PASS) * LINE_BYTES, lines[i] + (at < n_bytes ? at : 0),
                           at < n_bytes);
        });
    }
};

DEVICE int row_bytes_in(dtype type, const matrix &m)
{
    return type == DTYPE_BF16 ? m.n_in * (int)sizeof(bf16) : ROUND_UP(m.n_in, E4M3_BLOCK);
}

/* The barrier says both that a stage has arrived and that the one before it is free. */
template <typename T> DEVICE void load_stages(const product &p, const product_tile &tile, uint32_t shared)
{
    int thread = threadIdx.x - T::WARPS * WARP, n_steps = CEIL_DIV(p.weights.n_in, T::DEPTH);
    int weight_bytes = row_bytes_in(T::TYPE, p.weights), input_bytes = row_bytes_in(T::INPUT, p.weights);
    line_loader<T::LINES, T::PANELS, 0> weights(weight_bytes, [&](int line) {
        int64_t row = weight_row(p, tile, line * rows_in_line(T::TYPE));
        return row < 0 ? nullptr : (const char *)p.weights.data + row / rows_in_line(T::TYPE) * weight_bytes;
    });
    line_loader<T::ROWS, T::INPUT_PANELS, T::INPUTS_AT> inputs(input_bytes, [&](int line) -> const char * {
        if (line >= tile.rows.n_rows)
            return nullptr;
        int64_t row = input_row(p, tile.rows, line), head = head_of(p, tile.rows);
        if (T::INPUT == DTYPE_BF16)
            return (const char *)(p.op.in + row * p.op.in_stride + head * p.op.in_step);
        return (const char *)p.op.coded_in.codes + row * p.op.coded_in.stride + head * input_bytes;
    });
    unit_loader<T::TYPE, T::INPUT, T::PANELS, T::CHANNELS> units(p, tile, thread);
    input_scale_loader<T::PANELS, T::ROWS> input_scales(p, tile.rows, thread);
    auto copy = [&](int step, bool of_weights, bool of_inputs) {
        uint32_t stage = shared + step % T::STAGES * T::STAGE_BYTES;
        if (of_weights && step < n_steps) {
            weights.copy(stage, step);
            units.copy(stage + T::UNITS_AT, thread, step);
        }
        if (of_inputs && step < n_steps) {
            inputs.copy(stage, step);
            if (T::INPUT != DTYPE_BF16)
                input_scales.copy_next(stage + T::INPUT_SCALES_AT, thread);
        }
    };
    /* Weights are settled (see weights.cu), so they start to arrive while the input is still being made. */
#pragma unroll 1
    for (int step = 0; step < T::STAGES - 1; step++)
        copy(step, true, false);
    if (!p.overlaps)
        await_inputs();
#pragma unroll 1
    for (int step = 0; step < T::STAGES - 1; step++) {
        copy(step, false, true);
        copy_commit();
    }
    for (int step = 0; step < n_steps; step++) {
        copy_wait<T::STAGES - 2>();
        meet(0, T::THREADS);
        copy(step + T::STAGES - 1, true, true);
        copy_commit();
    }
    await_inputs(); /* Whatever follows relies on everything before. */
}

template <typename T> DEVICE void multiply_stages(const product &p, const product_tile &tile, float *stages)
{
    tile_sums<T> sums; /* The loaders wait for earlier kernels on its behalf. */
    lane_finish finishes[tile_sums<T>::M];
    unrolled<tile_sums<T>::M>([&](int m) {
        finishes[m] = {p, tile, channels_from(sums.first_channel + m * 16)};
    });
    for (int step = 0; step * T::DEPTH < p.weights.n_in; step++) {
        meet(0, T::THREADS);
        sums.add(p, reinterpret_cast<const char *>(stages) + step % T::STAGES * T::STAGE_BYTES);
    }
    meet(1, T::WARPS * WARP);
    sums.store(stages, finishes);
    meet(1, T::WARPS * WARP);
    write_output(p, tile, stages, T::SUM_STRIDE, threadIdx.x, T::WARPS * WARP);
}

template <typename T>
static __global__ void __launch_bounds__(T::THREADS, T::RESIDENT)
    product_kernel(const __grid_constant__ product p)
{
    extern __shared__ __align__(1024) float stages[];
    if (p.starts_next)
        let_next_start();
    if (p.groups.just_listed && !p.overlaps)
        await_inputs();
    product_tile tile = {find_rows(p, blockIdx.y, blockIdx.z, T::ROWS), (int)blockIdx.x, T::CHANNELS};
    if (tile.rows.n_rows == 0)
        await_inputs();
    else if (warp_index() >= T::WARPS)
        load_stages<T>(p, tile, shared_address(stages));
    else
        multiply_stages<T>(p, tile, stages);
}

template <typename T> static void launch_tiles(const product &p, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(p.weights.n_out, T::CHANNELS), count_row_tiles(p, T::ROWS), count_heads(p));
    bool alone = T::ROWS <= MIN_TILE_ROWS && device_has_warp_groups() &&
                 count_tiles(p, T::ROWS, T::CHANNELS) <= cuda_attribute(cudaDevAttrMultiProcessorCount);
    launch(product_kernel<T>, grid, T::THREADS, alone ? ALONE_SHARED_BYTES : T::BYTES, stream, p);
}

/* With few rows, stages are deep, so that barriers are rare. */
static auto bf16_tiles(const product &p, int rows)
{
    if (rows <= 8 && device_has_warp_groups() &&
        count_tiles(p, 8, 16) <= cuda_attribute(cudaDevAttrMultiProcessorCount))
        return launch_tiles<tile_shape<8, 16, 512, 4, 1, 1>>; /* so that more processors load */
    return rows <= 8    ? launch_tiles<tile_shape<8, 32, 256, 4, 2, 1>>
           : rows <= 16 ? launch_tiles<tile_shape<16, 32, 256, 4, 4, 2>>
           : rows <= 64 ? launch_tiles<tile_shape<64, 64, 64, 6, 4, 2>>
                        : launch_tiles<tile_shape<128, 128, 64, 3, 8, 2>>;
}

template <dtype TYPE, dtype INPUT> static auto coded_tiles(int rows)
{
    return rows <= 16
               ? launch_tiles<
                     tile_shape<16, 32 * rows_in_line(TYPE), 256, 3, 2 * rows_in_line(TYPE), 1, TYPE, INPUT>>
           : rows <= 64
               ? launch_tiles<tile_shape<64, 64, 128, 3, 4, 1, TYPE, INPUT>>
               : launch_tiles<tile_shape<128, 128, 128, INPUT == DTYPE_BF16 ? 2 : 3, 8, 1, TYPE, INPUT>>;
}

template <dtype INPUT> static auto coded_tiles(dtype type, int rows)
{
    return type == DTYPE_E4M3 ? coded_tiles<DTYPE_E4M3, INPUT>(rows) : coded_tiles<DTYPE_E2M1, INPUT>(rows);
}

void launch_by_warps(const product &p, int tile_rows, cudaStream_t stream)
{
    dtype type = p.weights.format.element;
    auto tiles = type == DTYPE_BF16    ? bf16_tiles(p, tile_rows)
                 : type == DTYPE_U4    ? coded_tiles<DTYPE_U4, DTYPE_BF16>(tile_rows)
                 : p.op.coded_in.codes ? coded_tiles<DTYPE_E4M3>(type, tile_rows)
                                       : coded_tiles<DTYPE_BF16>(type, tile_rows);
    tiles(p, stream);
}

/* It is the code that counts: a GPU also runs what was built for an older one. */
bool warps_multiply_fp8()
{
    cudaFuncAttributes built = {};
    cudaFuncGetAttributes(&built, product_kernel<tile_shape<8, 32, 256, 4, 2, 1>>);
    return CUDART_VERSION >= 12040 && built.ptxVersion >= 89;
}
