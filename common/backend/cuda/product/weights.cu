/* Fills weight matrices. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/product/coded_weights.cuh"

constexpr int THREADS = 256;

static __global__ void settle_kernel()
{
    await_inputs();
}

/* Products read their weights before they wait for the kernel in front of them. This kernel takes that
 * place, and lets nothing start until the weights are written. */
static void settle(cudaStream_t stream)
{
    launch(settle_kernel, 1, 1, 0, stream);
}

size_t cuda_matrix_bytes(const matrix *m)
{
    return m->type == DTYPE_E4M3   ? coded_matrix<e4m3_share>(*m).bytes()
           : m->type == DTYPE_E2M1 ? coded_matrix<e2m1_share>(*m).bytes()
                                   : (size_t)m->count * m->n_out * m->n_in * sizeof(bf16);
}

template <typename Share, typename Code, typename Scale>
DEVICE void store_shares(const matrix &m, int64_t row, int n_cols, Code code, Scale scale)
{
    constexpr int WORDS = sizeof(Share::words) / sizeof(uint32_t), LANES = WARP / GROUP_ROWS;
    coded_matrix<Share> to(m);
    for (int i = threadIdx.x; i < CEIL_DIV(n_cols, PANEL_COLUMNS) * LANES * WORDS; i += THREADS) {
        int panel = i / WORDS / LANES, lane = i / WORDS % LANES, word = i % WORDS,
            in_group = row % GROUP_ROWS;
        int column = panel * PANEL_COLUMNS + word * (PANEL_COLUMNS / WORDS) + lane * 2;
        auto half_from = [&](int first) {
            return Share::interleave(
                [&](int j) -> uint32_t { return first + 8 * j < n_cols ? code(first + 8 * j) : 0; });
        };
        int64_t unit = row / GROUP_ROWS * to.n_panels + panel;
        reinterpret_cast<uint32_t *>(to.codes_of(unit))[(in_group * LANES + lane) * WORDS + word] =
            half_from(column) | half_from(column + 1) << 16;
        if (lane == 0 && column < n_cols)
            Share::write_scale(to.scales_of(unit), in_group, word, scale(column));
    }
}

/* A block writes one row, counted over the whole stack, from `byte(index in the row)` and `scale(column)`. */
template <typename Byte, typename Scale>
DEVICE void store_coded_row(const matrix &m, int64_t row, int n_cols, Byte byte, Scale scale)
{
    auto nibble = [&](int column) { return byte(column / 2) >> column % 2 * 4 & 15; };
    if (m.type == DTYPE_E4M3)
        store_shares<e4m3_share>(m, row, n_cols, byte, scale);
    else
        store_shares<e2m1_share>(m, row, n_cols, nibble, scale);
}

static __global__ void store_coded_kernel(matrix m, matrix_rows rows)
{
    await_inputs();
    const uint8_t *codes = (const uint8_t *)rows.source + blockIdx.x * dtype_bytes(m.type, rows.n_cols);
    store_coded_row(
        m, (int64_t)rows.index * m.n_out + rows.first_row + blockIdx.x, rows.n_cols,
        [&](int index) { return codes[index]; },
        [&](int column) { return matrix_rows_scale(&rows, blockIdx.x, column / scale_block_cols(m.type)); });
}

static __global__ void store_kernel(matrix m, matrix_rows rows)
{
    await_inputs();
    int64_t row = blockIdx.x;
    bf16 *to = (bf16 *)m.data + ((int64_t)rows.index * m.n_out + rows.first_row + row) * m.n_in;
    const float *singles = (const float *)rows.source + row * rows.n_cols;
    const uint16_t *halves = (const uint16_t *)rows.source + row * rows.n_cols;
    for (int column = threadIdx.x; column < rows.n_cols; column += THREADS)
        if (rows.type == DTYPE_BF16)
            to[column] = halves[column];
        else
            to[column] =
                bf16_from_float(rows.type == DTYPE_F32 ? singles[column] : f16_to_float(halves[column]));
}

void cuda_matrix_store(const matrix *m, const matrix_rows *rows, cudaStream_t stream)
{
    launch(matrix_type_is_coded(m->type) ? store_coded_kernel : store_kernel, rows->n_rows, THREADS, 0,
           stream, *m, *rows);
    settle(stream);
}

static __global__ void randomize_kernel(matrix m, uint64_t seed, float bound)
{
    await_inputs();
    uint64_t start = (uint64_t)blockIdx.x * m.n_in;
    if (matrix_type_is_coded(m.type)) {
        store_coded_row(
            m, blockIdx.x, m.n_in,
            [&](int index) { return matrix_random_codes(m.type, seed, dtype_bytes(m.type, start) + index); },
            [&](int) { return matrix_random_scale(m.type, bound); });
        return;
    }
    for (int column = threadIdx.x; column < m.n_in; column += THREADS)
        ((bf16 *)m.data)[start + column] = matrix_random_item(seed, start + column, bound);
}

void cuda_matrix_randomize(const matrix *m, uint64_t seed, float bound, cudaStream_t stream)
{
    launch(randomize_kernel, m->count * m->n_out, THREADS, 0, stream, *m, seed, bound);
    settle(stream);
}

/* A warp takes one panel of one group, and turns it in shared memory so that it writes whole lines. */
template <typename Share> static __global__ void __launch_bounds__(THREADS) decode_kernel(matrix m, bf16 *out)
{
    constexpr int LINE_WORDS = PANEL_COLUMNS / 2 + 4;
    __shared__ __align__(16) uint32_t lines[THREADS / WARP][GROUP_ROWS][LINE_WORDS];
    coded_matrix<Share> from(m);
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, panel = blockIdx.y * (THREADS / WARP) + warp;
    int64_t group = blockIdx.x, unit = group * from.n_panels + min(panel, from.n_panels - 1);
    Share share;
    share.read(from.codes_of(unit), from.scales_of(unit), lane);
    unrolled<2 * PANEL_STEPS>([&](int i) { lines[warp][lane / 4][4 * i + lane % 4] = share.pair(i); });
    __syncwarp();
    await_inputs();
    int column = panel * PANEL_COLUMNS + lane % 8 * 8;
    for (int row = lane / 8; row < GROUP_ROWS && column < m.n_in; row += WARP / 8)
        *reinterpret_cast<uint4 *>(out + (group * GROUP_ROWS + row) * m.n_in + column) =
            *reinterpret_cast<const uint4 *>(&lines[warp][row][lane % 8 * 4]);
}

void cuda_matrix_decode(const matrix *m, bf16 *out, cudaStream_t stream)
{
    dim3 grid(m->n_out / GROUP_ROWS, CEIL_DIV(m->n_in, THREADS / WARP * PANEL_COLUMNS));
    launch(m->type == DTYPE_E4M3 ? decode_kernel<e4m3_share> : decode_kernel<e2m1_share>, grid, THREADS, 0,
           stream, *m, out);
}
