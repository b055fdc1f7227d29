/* The gated norm of the results that delta_scan.cu has left in the output. Half a warp takes one head of a
 * few rows. The last rows go first, since they may still be in L2. */
#include "backend/cuda/state/delta_blocks.cuh"

constexpr int THREADS = 128, BLOCK_HEADS = THREADS / HEAD_LANES, ROWS = 4;

static __global__ void __launch_bounds__(THREADS)
    delta_finish_kernel(const __grid_constant__ recurrence_op op)
{
    int wanted = blockIdx.y * BLOCK_HEADS + threadIdx.x / HEAD_LANES,
        head = min(wanted, op.n_value_heads - 1);
    int last_row = op.at.n_rows - 1 - (int)blockIdx.x * ROWS;
    int n_rows = head == wanted && lane_channel() < op.value_dim ? last_row + 1 - op.at.n_decode_rows : 0;
    float norm[8];
    uint4 results[ROWS] = {}, z[ROWS] = {};
    load8(norm, op.norm + value_column(op, 0));
    await_inputs();
    unrolled<ROWS>([&](int i) {
        if (i < n_rows) {
            results[i] = *own_output(op, head, last_row - i);
            z[i] = __ldcs(reinterpret_cast<const uint4 *>(op.z + (int64_t)(last_row - i) * op.stride +
                                                          value_column(op, head)));
        }
    });
    unrolled<ROWS>([&](int i) {
        float items[8];
        unpack8(items, results[i]);
        gate_results<true>(items, norm_factor(op, items), norm, z[i]);
        if (i < n_rows)
            write_output(op, head, last_row - i, pack8(items));
    });
}

void delta_finish(const recurrence_op &op, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(op.at.n_rows - op.at.n_decode_rows, ROWS), CEIL_DIV(op.n_value_heads, BLOCK_HEADS));
    launch(delta_finish_kernel, grid, THREADS, 0, stream, op);
}
