/* A product that shows whether two kernels sum in the same order.
 *
 * Rounding to BF16 would hide nearly every difference in an ordinary sum. So each input row reads the same
 * backwards, and every other row of weights reads as its own negative backwards: those outputs would be
 * zero if summed exactly, and consist of nothing but rounding error. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int THREADS = 256;
constexpr uint64_t WEIGHT_SEED = 1, INPUT_SEED = 2;

static __global__ void fill_kernel(bf16 *rows, int width, int stride, bool are_weights)
{
    await_inputs();
    uint64_t row = blockIdx.x, start = (are_weights ? row : row % PROBE_ROWS) * width;
    for (int column = threadIdx.x; column < width; column += THREADS) {
        int source = min(column, width - 1 - column);
        bf16 item = matrix_random_item(are_weights ? WEIGHT_SEED : INPUT_SEED, start + source, 1);
        bool negated = are_weights && row % 2 == 1 && source != column;
        rows[row * stride + column] = negated ? item ^ 0x8000 : item;
    }
}

void cuda_probe_fill(const matmul_op *op, cudaStream_t stream)
{
    const matrix *m = op->weights;
    /* The weights go first, so that they are settled when a product follows. */
    launch(fill_kernel, m->n_out, THREADS, 0, stream, (bf16 *)m->data, m->n_in, m->n_in, true);
    launch(fill_kernel, op->n_rows, THREADS, 0, stream, (bf16 *)op->in, m->n_in, op->in_stride, false);
}

static __global__ void compare_kernel(const uint32_t *rows, const uint32_t *expected, int width, int stride,
                                      int *differs)
{
    await_inputs();
    uint64_t row = blockIdx.x;
    for (int column = threadIdx.x; column < width; column += THREADS)
        if (rows[row * stride + column] != expected[row % PROBE_ROWS * width + column])
            *differs = true;
}

void cuda_probe_compare(const matmul_op *op, const void *expected, int *differs, cudaStream_t stream)
{
    int per_word = op->f32_out ? 1 : 2;
    launch(compare_kernel, op->n_rows, THREADS, 0, stream, (const uint32_t *)op->out,
           (const uint32_t *)expected, op->weights->n_out / per_word, op->out_stride / per_word, differs);
}
