/* Fills weight matrices. */
#include "backend/cuda/group/group.h"
#include "backend/cuda/product/job.cuh"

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

int cuda_matrix_extents(const matrix *m, int index, matrix_extent *out)
{
    int count = 0;
    auto add = [&](size_t at, size_t all_bytes) {
        if (size_t bytes = all_bytes / m->count)
            out[count++] = {(char *)m->data + at + index * bytes, bytes};
    };
    if (!format_is_coded(m->format)) {
        add(0, cuda_matrix_bytes(m));
        return count;
    }
    coded_matrix layout(*m);
    size_t n_rows = (size_t)m->count * m->n_out, units_at = layout.units - (char *)m->data;
    add(0, units_at);
    add(units_at, n_rows / GROUP_ROWS * layout.n_blocks * layout.bytes_of_unit);
    if (layout.row_scales)
        add((char *)layout.row_scales - (char *)m->data, n_rows * sizeof(float));
    return count;
}

size_t cuda_matrix_bytes(const matrix *m)
{
    return format_is_coded(m->format) ? coded_matrix(*m).bytes
                                      : (size_t)m->count * m->n_out * m->n_in * sizeof(bf16);
}

/* The nearest code to `code` / 2^shift. */
DEVICE uint32_t shrink_e2m1(uint32_t code, int shift)
{
    constexpr uint32_t HALVES = 0xc8643210; /* each size, doubled */
    int halves = (int)(((HALVES >> 4 * (code & 7) & 15) * 2 >> min(shift, 5)) + 1) / 2;
    return (code & 8) | (halves <= 4 ? halves : 5);
}

/* A block of threads writes one row, counted over the whole stack. The source gives `byte(index in the row)`,
 * `scale(column)`, `zero(column)` and `row_scale()`. */
template <typename Source> struct row_writer {
    const matrix &m;
    coded_matrix layout;
    int64_t row;
    int n_cols;
    Source source;

    __device__ char *line_at(int column) const
    {
        return (char *)m.data +
               (row / rows_in_line(m.format.element) * layout.n_blocks + column / E4M3_BLOCK) * LINE_BYTES;
    }

    __device__ char *unit_at(int column) const
    {
        return layout.units +
               (row / GROUP_ROWS * layout.n_blocks + column / E4M3_BLOCK) * layout.bytes_of_unit;
    }

    /* The item that serves a column, in the row's own part of a unit. */
    template <typename Item> __device__ Item &item_at(int column) const
    {
        int in_row = layout.bytes_of_unit / GROUP_ROWS / sizeof(Item);
        return reinterpret_cast<Item *>(
            unit_at(column))[row % GROUP_ROWS * in_row + column % E4M3_BLOCK * in_row / E4M3_BLOCK];
    }

    __device__ uint32_t nibble(int column) const
    {
        return source.byte(column / 2) >> column % 2 * 4 & 15;
    }

    /* `word(column, lane)` gives a lane's codes of the run that starts there. */
    template <typename Word> __device__ void write_nibbles(Word word) const
    {
        for (int i = threadIdx.x; i < n_cols / 8; i += THREADS) {
            int column = i / 4 * RUN_COLUMNS, lane = i % 4;
            int run = i / 4 % RUNS;
            reinterpret_cast<uint32_t *>(line_at(
                column))[nibbles_piece(row, lane, run / 2) * 4 + lane % 2 * 2 + run % 2] = word(column, lane);
        }
    }

    template <typename Code> __device__ void write_dequantized_codes(Code code) const
    {
        write_nibbles([&](int column, int lane) {
            uint32_t word = 0;
            unrolled<4, 2>([&](int pair, int half) {
                word |= place_code(m.format.element, code(column + 8 * pair + 2 * lane + half), pair, half);
            });
            return word;
        });
    }

    __device__ int exponent_at(int column) const
    {
        return (int)(float_to_bits(fabsf(source.scale(column))) >> 23);
    }

    /* Among the scales of E2M1. That of a block of zeros may be anything. */
    __device__ int largest_exponent() const
    {
        __shared__ int largest;
        if (threadIdx.x == 0)
            largest = 0;
        __syncthreads();
        int n_columns = m.format.block_cols;
        for (int column = threadIdx.x * n_columns; column < n_cols; column += THREADS * n_columns) {
            bool is_zero = true;
            for (int i = 0; i < n_columns / 2 && is_zero; i++)
                is_zero = (source.byte(column / 2 + i) & 0x77) == 0;
            if (!is_zero)
                atomicMax(&largest, exponent_at(column));
        }
        __syncthreads();
        return largest;
    }

    /* Each of these returns the power of two that it has left to the row's scale. */
    __device__ int write_e4m3() const
    {
        for (int column = threadIdx.x * 4; column < n_cols; column += THREADS * 4) {
            uint32_t word = 0;
            unrolled<4>(
                [&](int i) { word |= column + i < n_cols ? (uint32_t)source.byte(column + i) << 8 * i : 0; });
            *reinterpret_cast<uint32_t *>(line_at(0) + column) = word;
            if (row % GROUP_ROWS == 0 && column % E4M3_BLOCK == 0)
                *reinterpret_cast<float *>(unit_at(column)) = source.scale(column);
        }
        return 0;
    }

    /* Only a block whose scale is over MAX_LIFT powers of two below the row's largest is rounded. */
    __device__ int write_widened_e2m1() const
    {
        int largest = largest_exponent();
        write_nibbles([&](int column, int lane) {
            int lift = min(MAX_LIFT - largest + exponent_at(column), MAX_LIFT);
            if (lane == 0)
                item_at<uint8_t>(column) = max(lift, 0);
            return pack_e2m1([&](int j) {
                uint32_t code = nibble(column + 4 * lane + j);
                return lift < 0 ? shrink_e2m1(code, -lift) : code;
            });
        });
        return largest - 127 - (MAX_LIFT - LIFT_BIAS);
    }

    /* A block whose scale is zero, or over MAX_EXPONENT powers of two below the row's largest, becomes zeros.
     */
    __device__ int write_dequantized_e2m1() const
    {
        int largest = largest_exponent(), n_columns = m.format.block_cols;
        auto exponent = [&](int column) {
            return min(MAX_EXPONENT - largest + exponent_at(column), MAX_EXPONENT);
        };
        write_dequantized_codes([&](int column) {
            float scale = source.scale(column);
            return scale == 0 || exponent(column) < 0 ? 0 : nibble(column) ^ (scale < 0 ? 8 : 0);
        });
        for (int column = threadIdx.x * n_columns; column < n_cols; column += THREADS * n_columns)
            item_at<uint8_t>(column) =
                max(exponent(column), 0) << 3 | (float_to_bits(source.scale(column)) >> 20 & 7);
        return largest - 128;
    }

    __device__ int write_u4() const
    {
        write_dequantized_codes([&](int column) { return nibble(column); });
        int n_columns = has_bare_scales(m.format) ? RUN_COLUMNS : E4M3_BLOCK * 4 / unit_row_bytes(m.format);
        for (int column = threadIdx.x * n_columns; column < n_cols; column += THREADS * n_columns) {
            bf16 scale = bf16_from_float(source.scale(column) * U4_DIVISOR);
            if (has_bare_scales(m.format))
                item_at<bf16>(column) = scale;
            else
                item_at<uint32_t>(column) = scale | (uint32_t)u4_offset(source.zero(column)) << 16;
        }
        return 0;
    }

    __device__ void write() const
    {
        int power = m.format.element == DTYPE_E4M3 ? write_e4m3()
                    : m.format.element == DTYPE_U4 ? write_u4()
                    : m.format.fp8_inputs          ? write_widened_e2m1()
                                                   : write_dequantized_e2m1();
        if (layout.row_scales && threadIdx.x == 0)
            layout.row_scales[row] = ldexpf(source.row_scale(), power);
    }
};

struct loaded_row {
    const weight_format &format;
    const matrix_rows &rows;

    __device__ uint8_t byte(int index) const
    {
        return ((const uint8_t *)rows.source)[blockIdx.x * dtype_bytes(format.element, rows.n_cols) + index];
    }

    __device__ float scale(int column) const
    {
        return matrix_rows_scale(format, &rows, blockIdx.x, column / format.block_cols);
    }

    __device__ int zero(int column) const
    {
        return matrix_rows_zero(format, &rows, blockIdx.x, column / format.block_cols);
    }

    __device__ float row_scale() const
    {
        return matrix_rows_row_scale(format, &rows, blockIdx.x);
    }
};

struct random_row {
    const weight_format &format;
    uint64_t seed, first_byte;
    float bound;

    __device__ uint8_t byte(int index) const
    {
        return matrix_random_codes(format.element, seed, first_byte + index);
    }

    __device__ float scale(int) const
    {
        return matrix_random_scale(format, bound);
    }

    DEVICE int zero(int)
    {
        return U4_DEFAULT_ZERO;
    }

    __device__ float row_scale() const
    {
        return format.has_row_scales ? matrix_random_row_scale(format, bound) : 1;
    }
};

static __global__ void store_coded_kernel(const __grid_constant__ matrix m,
                                          const __grid_constant__ matrix_rows rows)
{
    await_inputs();
    int64_t row = (int64_t)rows.index * m.n_out + rows.first_row + blockIdx.x;
    row_writer<loaded_row>{m, coded_matrix(m), row, rows.n_cols, {m.format, rows}}.write();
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
    launch(format_is_coded(m->format) ? store_coded_kernel : store_kernel, rows->n_rows, THREADS, 0, stream,
           as_kept(*m), *rows);
    settle(stream);
}

static __global__ void randomize_kernel(const __grid_constant__ matrix m, uint64_t seed, float bound)
{
    await_inputs();
    uint64_t start = (uint64_t)blockIdx.x * m.n_in;
    if (format_is_coded(m.format)) {
        random_row source = {m.format, seed, dtype_bytes(m.format.element, start), bound};
        row_writer<random_row>{m, coded_matrix(m), blockIdx.x, m.n_in, source}.write();
        return;
    }
    for (int column = threadIdx.x; column < m.n_in; column += THREADS)
        ((bf16 *)m.data)[start + column] = matrix_random_item(seed, start + column, bound);
}

void cuda_matrix_randomize(const matrix *m, uint64_t seed, float bound, cudaStream_t stream)
{
    launch(randomize_kernel, m->count * m->n_out, THREADS, 0, stream, as_kept(*m), seed, bound);
    settle(stream);
}
