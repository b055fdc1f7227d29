/* Codes a product's input, where whatever wrote it has not. */
#include "backend/cuda/product/product.h"
#include "backend/cuda/runtime/coding.cuh"

constexpr int THREADS = 128, PIECES = 4;

bool cuda_coded_rows_grow(coded_rows *room, int n_rows, int n_matrices, int n_in)
{
    int max_rows = MAX(room->max_rows, n_rows);
    int stride = MAX(room->stride, n_matrices * ROUND_UP(n_in, E4M3_BLOCK));
    if (max_rows == room->max_rows && stride == room->stride)
        return true;
    cudaFree(room->codes);
    size_t n_codes = (size_t)max_rows * stride;
    auto *codes = static_cast<e4m3 *>(cuda_alloc(n_codes + n_codes / E4M3_BLOCK * sizeof(float)));
    *room = codes ? coded_rows{codes, reinterpret_cast<float *>(codes + n_codes), stride, max_rows}
                  : coded_rows{};
    return codes != nullptr;
}

static __global__ void __launch_bounds__(THREADS) quantize_kernel(quantize_op op)
{
    int64_t row = blockIdx.x;
    int padded = ROUND_UP(op.width, E4M3_BLOCK), first = (blockIdx.y * PIECES * THREADS + threadIdx.x) * 8;
    const bf16 *in = op.in + row * op.in_stride + blockIdx.z * op.step;
    uint4 bits[PIECES];
    await_inputs();
    unrolled<PIECES>([&](int i) {
        int column = first + i * THREADS * 8;
        bits[i] = column < op.width ? *reinterpret_cast<const uint4 *>(in + column) : uint4{};
    });
    unrolled<PIECES>([&](int i) {
        int column = first + i * THREADS * 8;
        if (column < padded)
            store8_coded(op.out, row, blockIdx.z * padded + column, bits[i]);
    });
}

void cuda_quantize(const quantize_op *op, cudaStream_t stream)
{
    CHECK(op->n_rows <= op->out.max_rows && op->n_parts * ROUND_UP(op->width, E4M3_BLOCK) <= op->out.stride);
    launch(quantize_kernel, dim3(op->n_rows, CEIL_DIV(op->width, PIECES * THREADS * 8), op->n_parts), THREADS,
           0, stream, *op);
}
