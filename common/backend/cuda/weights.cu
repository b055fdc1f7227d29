/* Fills weight matrices. */
#include "backend/cuda/coded_weights.cuh"
#include "backend/cuda/kernels.h"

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
    return m->type == DTYPE_E4M3 ? coded_matrix(*m).n_scales * (GROUP_PANEL_BYTES + sizeof(uint32_t))
                                 : (size_t)m->count * m->n_out * m->n_in * sizeof(bf16);
}

/* A block writes one row, counted over the whole stack, from `code(column)` and `scale(column)`. */
template <typename Code, typename Scale>
DEVICE void store_coded_row(const matrix &m, int64_t row, int n_cols, Code code, Scale scale)
{
    coded_matrix to(m);
    int64_t first = row / GROUP_ROWS * to.n_panels;
    for (int i = threadIdx.x; i < CEIL_DIV(n_cols, PANEL_COLUMNS) * 16; i += THREADS) {
        int panel = i / 16, quarter = i / PANEL_STEPS % 4, step = i % PANEL_STEPS;
        int column = panel * PANEL_COLUMNS + step * 16 + quarter * 2;
        auto at = [&](int ahead) -> uint32_t { return column + ahead < n_cols ? code(column + ahead) : 0; };
        reinterpret_cast<uint32_t *>(to.codes + (first + panel) * WARP + row % GROUP_ROWS * 4 +
                                     quarter)[step] =
            interleave_codes(at(0), at(8)) | interleave_codes(at(1), at(9)) << 16;
        if (row % GROUP_ROWS == 0 && i % 16 == 0)
            to.scales[first + panel] = split_scale(scale(column));
    }
}

static __global__ void store_coded_kernel(matrix m, matrix_rows rows)
{
    await_inputs();
    const uint8_t *codes = (const uint8_t *)rows.source + (int64_t)blockIdx.x * rows.n_cols;
    store_coded_row(
        m, (int64_t)rows.index * m.n_out + rows.first_row + blockIdx.x, rows.n_cols,
        [&](int column) { return codes[column]; },
        [&](int column) { return matrix_rows_scale(&rows, blockIdx.x, column / E4M3_BLOCK); });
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
    launch(m->type == DTYPE_E4M3 ? store_coded_kernel : store_kernel, rows->n_rows, THREADS, 0, stream, *m,
           *rows);
    settle(stream);
}

static __global__ void randomize_kernel(matrix m, uint64_t seed, float bound)
{
    await_inputs();
    uint64_t start = (uint64_t)blockIdx.x * m.n_in;
    if (m.type == DTYPE_E4M3) {
        store_coded_row(
            m, blockIdx.x, m.n_in,
            [&](int column) { return matrix_random_codes(m.type, seed, start + column); },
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
static __global__ void __launch_bounds__(THREADS) decode_kernel(matrix m, bf16 *out)
{
    constexpr int LINE_WORDS = PANEL_COLUMNS / 2 + 4;
    __shared__ __align__(16) uint32_t lines[THREADS / WARP][GROUP_ROWS][LINE_WORDS];
    coded_matrix from(m);
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, panel = blockIdx.y * (THREADS / WARP) + warp;
    int64_t group = blockIdx.x, unit = group * from.n_panels + min(panel, from.n_panels - 1);
    uint4 words = from.codes[unit * WARP + lane];
    weight_decoder decode(from.scales[unit]);
    unrolled<PANEL_STEPS>([&](int step) {
        uint32_t *pairs = &lines[warp][lane / 4][step * 8 + lane % 4];
        pairs[0] = decode.first(word_of(words, step));
        pairs[4] = decode.second(word_of(words, step));
    });
    __syncwarp();
    await_inputs();
    int column = panel * PANEL_COLUMNS + lane % 8 * 8;
    for (int row = lane / 8; row < GROUP_ROWS && column < m.n_in; row += WARP / 8)
        *reinterpret_cast<uint4 *>(out + (group * GROUP_ROWS + row) * m.n_in + column) =
            *reinterpret_cast<const uint4 *>(&lines[warp][row][lane % 8 * 4]);
}

void cuda_matrix_decode(const matrix *m, bf16 *out, cudaStream_t stream)
{
    dim3 grid(m->n_out / GROUP_ROWS, CEIL_DIV(coded_matrix(*m).n_panels, THREADS / WARP));
    launch(decode_kernel, grid, THREADS, 0, stream, *m, out);
}
