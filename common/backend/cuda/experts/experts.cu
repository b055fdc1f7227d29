/* Runs the chosen experts: sorts the picks, multiplies twice, and adds each row's results in order. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int SORT_THREADS = 1024, COMBINE_THREADS = 128;
static_assert(SORT_THREADS >= MAX_EXPERTS, "one thread lays out each expert");

struct sort_job {
    const int32_t *ids;
    int32_t *picks;
    row_tile *tiles;
    int n_picks, n_tiles, tile_rows, first_expert, n_held;
};

/* Calls visit(pick, expert) for all picks of held experts, with several loads in flight. */
template <typename Visit> DEVICE void for_each_pick(const sort_job &job, Visit visit)
{
    constexpr int BATCH = 8;
    for (int first = threadIdx.x; first < job.n_picks; first += BATCH * blockDim.x) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0, pick = first; i < BATCH; i++, pick += blockDim.x)
            experts[i] = pick < job.n_picks ? job.ids[pick] : -1;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (int held = held_expert(experts[i], job.first_expert, job.n_held); held >= 0)
                visit(first + i * blockDim.x, held);
    }
}

/* The order within one expert varies from run to run, which no result depends on. */
static __global__ void __launch_bounds__(SORT_THREADS) sort_kernel(sort_job job)
{
    __shared__ int counters[SORT_THREADS], pick_totals[WARP], tile_totals[WARP];
    int expert = threadIdx.x, n_picks, n_used_tiles;
    counters[expert] = 0;
    __syncthreads();
    await_inputs();
    for_each_pick(job, [&](int, int id) { atomicAdd(&counters[id], 1); });
    __syncthreads();

    int count = counters[expert];
    int first = block_prefix(count, pick_totals, n_picks);
    counters[expert] = first;
    int tile = block_prefix(CEIL_DIV(count, job.tile_rows), tile_totals, n_used_tiles);
    for (int done = 0; done < count; done += job.tile_rows)
        job.tiles[tile++] = {expert, first + done, min(job.tile_rows, count - done)};
    for (tile = n_used_tiles + threadIdx.x; tile < job.n_tiles; tile += blockDim.x)
        job.tiles[tile] = {};
    for_each_pick(job, [&](int pick, int id) { job.picks[atomicAdd(&counters[id], 1)] = pick; });
}

static __global__ void combine_kernel(moe_experts_op op, const bf16 *results, int width, int n_held)
{
    /* The ids are older than both products, so they can be read before the wait, past the first-level cache.
     */
    int64_t row = blockIdx.x;
    int lane = threadIdx.x % WARP, id = lane < op.n_chosen ? __ldcg(&op.ids[row * op.n_chosen + lane]) : -1;
    uint32_t held_choices = __ballot_sync(ALL_LANES, held_expert(id, op.first_expert, n_held) >= 0);
    await_inputs();
    int column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8;
    if (column >= width)
        return;
    float sum[8] = {}, shared[8] = {};
    if (op.shared)
        load8(shared, op.shared + row * width + column);
#pragma unroll 2
    for (int choice = 0; choice < op.n_chosen; choice++) {
        int64_t pick = row * op.n_chosen + choice;
        bool held = held_choices >> choice & 1;
        uint4 bits = held ? *reinterpret_cast<const uint4 *>(results + pick * width + column) : uint4{};
        float x[8], weight = held ? op.weights[pick] : 0;
        unpack8(x, bits);
        for (int i = 0; i < 8; i++)
            sum[i] = fmaf(weight, x[i], sum[i]);
    }
    for (int i = 0; i < 8; i++)
        sum[i] += shared[i];
    store8(op.out + row * width + column, sum);
}

int cuda_expert_tiles(int n_picks, int n_experts, int tile_rows)
{
    /* An expert's first tile takes at least one pick, and each further one takes a whole tile's more. */
    int n_used = MIN(n_picks, n_experts);
    return n_used + (n_picks - n_used) / tile_rows;
}

static matmul_op dense_rows(const matrix *weights, const bf16 *in)
{
    matmul_op op = {};
    op.weights = weights;
    op.in = in;
    op.in_stride = weights->n_in;
    op.out_stride = weights->n_out;
    return op;
}

static row_groups group_picks(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream)
{
    int n_picks = op->n_rows * op->n_chosen, n_experts = scratch->n_experts, n_held = op->down->count;
    if (op->n_rows == 1 ||
        4 * n_picks <= n_experts) /* Few would share an expert, and those meet in the cache. */
        return {nullptr, nullptr, op->ids, n_picks, 1, op->n_chosen, !op->independent, op->first_expert};
    int tile_rows = cuda_tile_rows(CEIL_DIV(n_picks, n_experts));
    int n_tiles = cuda_expert_tiles(n_picks, n_held, tile_rows);
    launch(sort_kernel, 1, n_picks > 1024 ? SORT_THREADS : ROUND_UP(n_held, 4 * WARP), 0, stream,
           sort_job{op->ids, scratch->picks, scratch->tiles, n_picks, n_tiles, tile_rows, op->first_expert,
                    n_held});
    return {scratch->tiles, scratch->picks, nullptr, n_tiles, tile_rows, op->n_chosen, true, 0};
}

void cuda_moe_experts(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream)
{
    if (op->n_rows == 0)
        return;
    row_groups groups = group_picks(op, scratch, stream);
    matmul_op gate_up = dense_rows(op->gate_up, op->in);
    gate_up.activated = scratch->hidden;
    gate_up.limit = op->limit;
    gate_up.independent = !groups.just_listed;
    cuda_grouped_product(&gate_up, &groups, stream);

    groups.outputs_per_input = 1;
    groups.just_listed = false;
    matmul_op down = dense_rows(op->down, scratch->hidden);
    down.out = scratch->results;
    cuda_grouped_product(&down, &groups, stream);

    int width = op->down->n_out;
    launch(combine_kernel, dim3(op->n_rows, CEIL_DIV(width / 8, COMBINE_THREADS)), COMBINE_THREADS, 0, stream,
           *op, scratch->results, width, op->down->count);
}
