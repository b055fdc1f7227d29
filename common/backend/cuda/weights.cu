/* Fills weight matrices. */
#include "backend/cuda/device.cuh"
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
    launch(store_kernel, rows->n_rows, THREADS, 0, stream, *m, *rows);
    settle(stream);
}

static __global__ void randomize_kernel(matrix m, uint64_t seed, float bound)
{
    await_inputs();
    uint64_t start = (uint64_t)blockIdx.x * m.n_in;
    for (int column = threadIdx.x; column < m.n_in; column += THREADS)
        ((bf16 *)m.data)[start + column] = matrix_random_item(seed, start + column, bound);
}

void cuda_matrix_randomize(const matrix *m, uint64_t seed, float bound, cudaStream_t stream)
{
    launch(randomize_kernel, m->count * m->n_out, THREADS, 0, stream, *m, seed, bound);
    settle(stream);
}
