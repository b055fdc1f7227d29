/* Chooses each row's experts. A warp takes a row, and lane l has experts l, l + 32, and so on. */
#include "backend/cuda/experts/experts.h"
#include "backend/cuda/runtime/device.cuh"

extern "C" {
#include "backend/cuda/runtime/overlap.h"
}

constexpr int BLOCK_ROWS = 4;

/* Ranks are sort keys, above these two. */
constexpr uint32_t TAKEN = 0, IN_DROPPED_GROUP = 1;

DEVICE uint32_t rank_of(float value)
{
    return max(float_sort_key(value), IN_DROPPED_GROUP + 1);
}

/* Without the branches of exact division and roots, a lane works on all its experts at once. */
DEVICE float quick_sigmoid(float logit)
{
    return __fdividef(1, 1 + __expf(-logit));
}

DEVICE float root_softplus(float logit)
{
    float root, softplus = fmaxf(logit, 0) + log1pf(__expf(-fabsf(logit)));
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(softplus));
    return root;
}

template <int EACH> struct route_row {
    struct memory {
        float scores[EACH * WARP], biased[EACH * WARP];
        uint32_t group_ranks[EACH * WARP];
        bool is_kept[EACH * WARP];
    };

    const moe_route_op &op;
    memory &shared;
    int64_t row;
    int lane = threadIdx.x;
    uint32_t ranks[EACH];

    __device__ bool exists(int i) const
    {
        return i * WARP + lane < op.n_experts;
    }

    __device__ __forceinline__ void score(const float (&bias)[EACH], const float (&logit_bias)[EACH])
    {
        float x[EACH], largest = -INFINITY, total = 0;
        /* Every lane reads something, so that all loads are in flight together. */
        int last = op.n_experts - (op.shared_weights == nullptr);
        float of_shared = route_logit(&op, row, last);
        unrolled<EACH>([&](int i) { x[i] = route_logit(&op, row, min(i * WARP + lane, last)); });
        unrolled<EACH>([&](int i) { x[i] = exists(i) ? x[i] + logit_bias[i] : -INFINITY; });
        if (op.shared_weights && lane == 0)
            op.shared_weights[row] = quick_sigmoid(of_shared);
        if (op.scoring == ROUTE_SOFTMAX) {
            unrolled<EACH>([&](int i) { largest = fmaxf(largest, x[i]); });
            largest = warp_max(largest);
            unrolled<EACH>([&](int i) { total += x[i] = __expf(x[i] - largest); });
            total = __fdividef(1, warp_sum(total));
            unrolled<EACH>([&](int i) { x[i] *= total; });
        } else if (op.scoring == ROUTE_SIGMOID) {
            unrolled<EACH>([&](int i) { x[i] = quick_sigmoid(x[i]); });
        } else {
            unrolled<EACH>([&](int i) { x[i] = root_softplus(x[i]); });
        }
        unrolled<EACH>([&](int i) {
            shared.scores[i * WARP + lane] = x[i];
            shared.biased[i * WARP + lane] = x[i] + bias[i];
            ranks[i] = exists(i) ? rank_of(x[i] + bias[i]) : TAKEN;
        });
        __syncwarp();
    }

    __device__ __forceinline__ void drop_weak_groups()
    {
        int size = op.n_experts / op.n_groups;
        for (int group = lane; group < op.n_groups; group += WARP) {
            float best = -INFINITY, second = -INFINITY;
            int start = group % size; /* Each starts elsewhere, and so in another bank. */
#pragma unroll 8
            for (int i = start; i < start + size; i++) {
                float value = shared.biased[group * size + (i < size ? i : i - size)];
                second = fmaxf(second, fminf(best, value));
                best = fmaxf(best, value);
            }
            shared.group_ranks[group] =
                rank_of(op.scoring == ROUTE_SIGMOID && size > 1 ? best + second : best);
        }
        __syncwarp();
        for (int group = lane; group < op.n_groups; group += WARP) {
            uint32_t own = shared.group_ranks[group];
            int n_better = 0;
#pragma unroll 8
            for (int other = 0; other < op.n_groups; other++)
                n_better +=
                    other < group ? shared.group_ranks[other] >= own : shared.group_ranks[other] > own;
            shared.is_kept[group] = n_better < op.n_kept_groups;
        }
        __syncwarp();
        unrolled<EACH>([&](int i) {
            if (exists(i) && !shared.is_kept[(i * WARP + lane) / size])
                ranks[i] = IN_DROPPED_GROUP;
        });
    }

    __device__ __forceinline__ int take_best()
    {
        uint32_t best = TAKEN, expert = UINT32_MAX;
        unrolled<EACH>([&](int i) { best = max(best, ranks[i]); });
        best = __reduce_max_sync(ALL_LANES, best);
        unrolled<EACH>([&](int i) { expert = min(expert, ranks[i] == best ? i * WARP + lane : UINT32_MAX); });
        expert = __reduce_min_sync(ALL_LANES, expert);
        unrolled<EACH>([&](int i) { ranks[i] = i * WARP + lane == (int)expert ? TAKEN : ranks[i]; });
        return expert;
    }

    /* Lane i gets choice i. */
    __device__ __forceinline__ int choose()
    {
        if (op.hashed)
            return op.hashed[(int64_t)op.tokens[row] * op.n_chosen + min(lane, op.n_chosen - 1)];
        if (op.n_groups > 1 && op.n_kept_groups < op.n_groups)
            drop_weak_groups();
        int id = 0;
        for (int choice = 0; choice < op.n_chosen; choice++) {
            int expert = take_best();
            id = lane == choice ? expert : id;
        }
        return id;
    }
};

/* Without a count of blocks in its bounds, ptxas would save registers by waiting for each load in turn. */
template <int EACH>
static __global__ void __launch_bounds__(WARP *BLOCK_ROWS, 4)
    choose_kernel(const __grid_constant__ moe_route_op op)
{
    __shared__ typename route_row<EACH>::memory memories[BLOCK_ROWS];
    route_row<EACH> r = {op, memories[threadIdx.y], blockIdx.x * BLOCK_ROWS + threadIdx.y};
    float bias[EACH], logit_bias[EACH];
    unrolled<EACH>(
        [&](int i) { logit_bias[i] = op.logit_bias && r.exists(i) ? op.logit_bias[i * WARP + r.lane] : 0; });
    unrolled<EACH>([&](int i) { bias[i] = op.bias && r.exists(i) ? op.bias[i * WARP + r.lane] : 0; });
    await_inputs();
    if (r.row >= op.n_rows)
        return;
    r.score(bias, logit_bias);
    int id = r.choose();
    float score = r.shared.scores[id], total = warp_sum(r.lane < op.n_chosen ? score : 0);
    if (r.lane < op.n_chosen) {
        op.ids[r.row * op.n_chosen + r.lane] = id;
        op.weights[r.row * op.n_chosen + r.lane] = (op.normalize ? score / (total + 1e-20f) : score) *
                                                   op.scale * (op.expert_scales ? op.expert_scales[id] : 1);
    }
}

void cuda_moe_route(const moe_route_op *op, cudaStream_t stream)
{
    if (op->n_rows == 0)
        return;
    auto kernel = op->n_experts <= 4 * WARP   ? choose_kernel<4>
                  : op->n_experts <= 8 * WARP ? choose_kernel<8>
                                              : choose_kernel<MAX_EXPERTS / WARP>;
    launch(kernel, CEIL_DIV(op->n_rows, BLOCK_ROWS), dim3(WARP, BLOCK_ROWS), 0, stream, *op);
    size_t row_bytes = op->n_rows * sizeof(float), pick_bytes = op->n_chosen * row_bytes;
    footprint touched = {{{op->logits, op->n_parts * op->part_stride * row_bytes}, {op->tokens, row_bytes}},
                         {{op->ids, pick_bytes}, {op->weights, pick_bytes}, {op->shared_weights, row_bytes}}};
    cuda_declare(&touched, stream);
}
