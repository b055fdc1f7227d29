/* Chooses each row's experts. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int EXPERT_WARPS = 4, ROW_WARPS = 2;

/* A warp takes ROWS rows and EXPERTS experts. Its lanes split the columns in the same way at any size. */
template <int ROWS, int EXPERTS, int UNROLL>
static __global__ void __launch_bounds__(WARP *EXPERT_WARPS *ROW_WARPS)
    gate_kernel(moe_route_op op, float *logits)
{
    int64_t first_row = (blockIdx.x * ROW_WARPS + threadIdx.z) * ROWS;
    int first_expert = (blockIdx.y * EXPERT_WARPS + threadIdx.y) * EXPERTS;
    if (ROWS == 1 && first_row < op.n_rows && first_expert < op.n_experts)
        for (int column = threadIdx.x * 8; column < op.width; column += WARP * 8)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(op.gate + first_expert * op.width + column));
    await_inputs();
    if (first_row >= op.n_rows || first_expert >= op.n_experts)
        return;
    float sums[ROWS][EXPERTS] = {};
#pragma unroll UNROLL
    for (int column = threadIdx.x * 8; column < op.width; column += WARP * 8) {
        float gate[EXPERTS][8], x[8];
#pragma unroll
        for (int e = 0; e < EXPERTS; e++)
            load8(gate[e], op.gate + min(first_expert + e, op.n_experts - 1) * op.width + column);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            load8(x, op.in + MIN(first_row + r, op.n_rows - 1) * op.width + column);
#pragma unroll
            for (int e = 0; e < EXPERTS; e++)
                for (int i = 0; i < 8; i++)
                    sums[r][e] = fmaf(x[i], gate[e][i], sums[r][e]);
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
        for (int e = 0; e < EXPERTS; e++) {
            float sum = warp_sum(sums[r][e]);
            if (threadIdx.x == 0 && first_row + r < op.n_rows && first_expert + e < op.n_experts)
                logits[(first_row + r) * op.n_experts + first_expert + e] = sum;
        }
}

template <int ROWS, int EXPERTS, int UNROLL>
static void launch_gate(const moe_route_op *op, float *logits, cudaStream_t stream)
{
    dim3 grid(CEIL_DIV(op->n_rows, ROWS * ROW_WARPS), CEIL_DIV(op->n_experts, EXPERTS * EXPERT_WARPS));
    launch(gate_kernel<ROWS, EXPERTS, UNROLL>, grid, dim3(WARP, EXPERT_WARPS, ROW_WARPS), 0, stream, *op,
           logits);
}

/* One row, worked on by one warp. */
struct route_row {
    float scores[MAX_EXPERTS], biased[MAX_EXPERTS];
    uint64_t group_ranks[MAX_EXPERTS], ranks[MAX_EXPERTS];
};

constexpr uint64_t INDEX_MASK = 0xffff, IN_KEPT_GROUP = 1ull << 48;

/* Larger is better. Never 0, and distinct for distinct indices. */
DEVICE uint64_t rank_of(float value, int index)
{
    return (uint64_t)float_sort_key(value) << 16 | (INDEX_MASK - index);
}

DEVICE float score_alone(route_scoring scoring, float logit)
{
    return scoring == ROUTE_SIGMOID ? 1 / (1 + expf(-logit))
                                    : sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

DEVICE void score_experts(const moe_route_op &op, const float *logits, route_row &row)
{
    float largest = -INFINITY, total = 0;
    for (int e = threadIdx.x; e < op.n_experts; e += WARP)
        largest = fmaxf(largest, row.scores[e] = logits[e]);
    if (op.scoring == ROUTE_SOFTMAX) {
        largest = warp_max(largest);
        for (int e = threadIdx.x; e < op.n_experts; e += WARP)
            total += row.scores[e] = expf(row.scores[e] - largest);
        total = warp_sum(total);
    }
    for (int e = threadIdx.x; e < op.n_experts; e += WARP) {
        row.scores[e] =
            op.scoring == ROUTE_SOFTMAX ? row.scores[e] / total : score_alone(op.scoring, row.scores[e]);
        row.biased[e] = row.scores[e] + (op.bias ? op.bias[e] : 0);
        row.ranks[e] = rank_of(row.biased[e], e);
    }
    __syncwarp();
}

/* Lifts the experts of the best groups above all others. */
DEVICE void keep_groups(const moe_route_op &op, route_row &row)
{
    int size = op.n_experts / op.n_groups;
    for (int group = threadIdx.x; group < op.n_groups; group += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (int e = group * size; e < (group + 1) * size; e++) {
            second = fmaxf(second, fminf(best, row.biased[e]));
            best = fmaxf(best, row.biased[e]);
        }
        row.group_ranks[group] =
            rank_of(op.scoring == ROUTE_SIGMOID && size > 1 ? best + second : best, group);
    }
    __syncwarp();
    for (int e = threadIdx.x; e < size * op.n_groups; e += WARP) {
        int n_better = 0;
        for (int group = 0; group < op.n_groups; group++)
            n_better += row.group_ranks[group] > row.group_ranks[e / size];
        if (n_better < op.n_kept_groups)
            row.ranks[e] |= IN_KEPT_GROUP;
    }
}

/* The best expert that ranks below `last`, which then becomes its rank. */
DEVICE int next_best(const moe_route_op &op, const route_row &row, uint64_t &last)
{
    uint64_t best = 0;
    for (int e = threadIdx.x; e < op.n_experts; e += WARP)
        best = row.ranks[e] < last ? max(best, row.ranks[e]) : best;
    last = warp_max(best);
    return INDEX_MASK - (last & INDEX_MASK);
}

static __global__ void choose_kernel(moe_route_op op, const float *logits)
{
    __shared__ route_row row;
    await_inputs();
    score_experts(op, logits + (int64_t)blockIdx.x * op.n_experts, row);
    if (op.n_groups > 1 && op.n_kept_groups < op.n_groups)
        keep_groups(op, row);

    int lane = threadIdx.x, id = 0; /* Lane i keeps choice i. */
    const int32_t *hashed = op.hashed ? op.hashed + (int64_t)op.tokens[blockIdx.x] * op.n_chosen : nullptr;
    uint64_t last = UINT64_MAX;
    float total = 0;
    for (int choice = 0; choice < op.n_chosen; choice++) {
        int expert = hashed ? hashed[choice] : next_best(op, row, last);
        total += row.scores[expert];
        id = lane == choice ? expert : id;
    }
    if (lane < op.n_chosen) {
        int64_t pick = (int64_t)blockIdx.x * op.n_chosen + lane;
        op.ids[pick] = id;
        op.weights[pick] = (op.normalize ? row.scores[id] / (total + 1e-20f) : row.scores[id]) * op.scale;
    }
}

void cuda_moe_route(const moe_route_op *op, float *logits, cudaStream_t stream)
{
    int n_logits = op->n_rows * op->n_experts;
    if (n_logits <= 2048)
        launch_gate<1, 1, 8>(op, logits, stream);
    else if (n_logits <= 32768)
        launch_gate<4, 2, 4>(op, logits, stream);
    else
        launch_gate<8, 4, 1>(op, logits, stream);
    launch(choose_kernel, op->n_rows, WARP, 0, stream, *op, logits);
}
