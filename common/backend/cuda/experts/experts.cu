/* Runs the chosen experts: sorts the picks, multiplies twice (grouped GEMM), and adds each row's results in
 * order. */
#include "backend/cuda/experts/experts.h"
#include "backend/cuda/rows/norm.cuh"

constexpr int SORT_THREADS = MAX_EXPERTS, THREAD_PICKS = 8, BLOCK_PICKS = SORT_THREADS * THREAD_PICKS;
constexpr int COMBINE_THREADS = 64, N_PRODUCTS = 2;

struct sort_job {
    const int32_t *ids;
    int32_t *counts, *picks, *slots, *n_claimed;
    row_tile *tiles;
    int n_picks, n_tiles, tile_rows, first_expert, n_held;
    int32_t *cleared; /* NULL, or the ids again */
};

/* A thread's picks: the held expert of each or -1, and its place among the block's picks of that expert. That
 * order varies from run to run, which no result depends on. */
struct counted_picks {
    int experts[THREAD_PICKS], places[THREAD_PICKS];

    DEVICE int pick(int i)
    {
        return blockIdx.x * BLOCK_PICKS + i * SORT_THREADS + threadIdx.x;
    }

    __device__ counted_picks(const sort_job &job, int (&counts)[SORT_THREADS])
    {
        counts[threadIdx.x] = 0;
        __syncthreads();
        await_inputs();
        unrolled<THREAD_PICKS>([&](int i) {
            experts[i] =
                pick(i) < job.n_picks ? held_expert(job.ids[pick(i)], job.first_expert, job.n_held) : -1;
        });
        unrolled<THREAD_PICKS>(
            [&](int i) { places[i] = experts[i] < 0 ? 0 : atomicAdd(&counts[experts[i]], 1); });
        __syncthreads();
    }
};

static __global__ void __launch_bounds__(SORT_THREADS) count_kernel(sort_job job)
{
    __shared__ int counts[SORT_THREADS];
    counted_picks counted(job, counts);
    job.counts[blockIdx.x * SORT_THREADS + threadIdx.x] = counts[threadIdx.x];
}

/* A counting sort. Several blocks need `count_kernel` first. */
static __global__ void __launch_bounds__(SORT_THREADS) sort_kernel(sort_job job)
{
    __shared__ int counts[SORT_THREADS], pick_totals[WARP], tile_totals[WARP];
    counted_picks own(job, counts);
    int expert = threadIdx.x, count = gridDim.x == 1 ? counts[expert] : 0, before = 0, n_slots, n_used_tiles;
#pragma unroll 8
    for (unsigned block = 0; block < gridDim.x && gridDim.x > 1; block++) {
        int in_block = job.counts[block * SORT_THREADS + expert];
        count += in_block;
        before += block < blockIdx.x ? in_block : 0;
    }
    int first = block_prefix(count, pick_totals, n_slots);
    counts[expert] = first + before;
    int tile = block_prefix(CEIL_DIV(count, job.tile_rows), tile_totals, n_used_tiles);
    unrolled<THREAD_PICKS>([&](int i) {
        if (own.experts[i] < 0)
            return;
        int slot = counts[own.experts[i]] + own.places[i];
        job.picks[slot] = own.pick(i), job.slots[own.pick(i)] = slot;
        if (job.cleared)
            job.cleared[own.pick(i)] = 0;
    });
    if (blockIdx.x > 0)
        return;
    if (threadIdx.x < N_PRODUCTS)
        job.n_claimed[threadIdx.x] = 0;
    for (int done = 0; done < count; done += job.tile_rows)
        job.tiles[tile++] = {expert, first + done, min(job.tile_rows, count - done)};
    for (tile = n_used_tiles + threadIdx.x; tile < job.n_tiles; tile += SORT_THREADS)
        job.tiles[tile] = {};
}

/* Without `results`, a pick of a held expert has its slot's row of `by_slot`. */
struct combine_job : moe_combine_op {
    const bf16 *by_slot;
    const int32_t *ids, *slots; /* the latter NULL if picks were not sorted */
    int first_expert, n_held;

    __device__ const char *result_of(int pick) const
    {
        if (results)
            return reinterpret_cast<const char *const volatile *>(results)[pick];
        bool is_held = held_expert(__ldcg(&ids[pick]), first_expert, n_held) >= 0;
        int64_t slot = slots ? __ldcg(&slots[pick]) : pick;
        return is_held ? reinterpret_cast<const char *>(by_slot + slot * width) : nullptr;
    }
};

/* A block's row. Lane i of each warp knows choice i, and the lane after those the shared expert. */
struct row_combiner {
    const combine_job &op;
    int64_t row = blockIdx.x;
    const char *own_result = nullptr;
    float own_weight = 0;

    /* The route is older than both products, so it can be read before the wait, past the first-level cache.
     */
    __device__ explicit row_combiner(const combine_job &job) : op(job)
    {
        static_assert(MAX_CHOSEN_EXPERTS < WARP);
        int lane = threadIdx.x % WARP, pick = blockIdx.x * op.n_chosen + lane;
        if (lane < op.n_chosen) {
            float weight = __ldcg(&op.weights[pick]);
            own_result = op.result_of(pick), own_weight = own_result ? weight : 0;
        } else if (lane == op.n_chosen && op.shared) {
            own_result = reinterpret_cast<const char *>(op.shared + row * op.width);
            own_weight = op.shared_weights ? __ldcg(&op.shared_weights[row]) : 1;
        }
    }

    /* Eight columns. The whole warp takes part. */
    __device__ __forceinline__ void write(bf16 *out_row, int column) const
    {
        constexpr int BATCH = 9;
        float sum[8] = {};
        for (int first = 0; first <= op.n_chosen; first += BATCH) {
            uint4 bits[BATCH];
            unrolled<BATCH>([&](int i) {
                auto items = reinterpret_cast<const uint4 *>(address_in_lane(own_result, first + i));
                bits[i] = items && column < op.width ? items[column / 8] : uint4{};
            });
            unrolled<BATCH>([&](int i) {
                float weight = __shfl_sync(ALL_LANES, own_weight, first + i), x[8];
                unpack8(x, bits[i]);
                unrolled<8>([&](int j) { sum[j] = fmaf(weight, x[j], sum[j]); });
            });
        }
        if (column < op.width)
            store8(out_row + column, sum);
    }
};

static __global__ void __launch_bounds__(COMBINE_THREADS, 8)
    combine_kernel(const __grid_constant__ combine_job op)
{
    row_combiner combiner(op);
    await_inputs();
    combiner.write(op.out + combiner.row * op.width, (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8);
}

/* Each thread normalises the columns that it has just added up, which wait in shared memory. */
static __global__ void __launch_bounds__(MAX_NORM_THREADS, 1)
    combine_norm_kernel(const __grid_constant__ combine_job op, norm_op norm)
{
    extern __shared__ __align__(16) bf16 combined[];
    row_combiner combiner(op);
    norm.in = combined, norm.in_stride = 0;
    norm_row(norm, blockIdx.x, [&] {
        let_next_start();
        await_inputs();
        if (norm.residual && (int)threadIdx.x * 8 < norm.width)
            asm volatile("prefetch.global.L1 [%0];" ::"l"(norm.residual + combiner.row * norm.width +
                                                          threadIdx.x * 8));
        for (int first = 0; first < op.width; first += blockDim.x * 8)
            combiner.write(combined, first + threadIdx.x * 8);
    });
}

static void launch_combine(const combine_job &job, cudaStream_t stream)
{
    launch(combine_kernel, dim3(job.n_rows, CEIL_DIV(job.width / 8, COMBINE_THREADS)), COMBINE_THREADS, 0,
           stream, job);
}

void cuda_moe_combine(const moe_combine_op *op, cudaStream_t stream)
{
    launch_combine({*op, nullptr, nullptr, nullptr, 0, 0}, stream);
}

/* The most that any routing can need: an expert's first tile takes at least one pick, and each further one
 * takes a whole tile's more. */
static int count_tiles(int n_picks, int n_experts, int tile_rows)
{
    int n_used = MIN(n_picks, n_experts);
    return n_used + (n_picks - n_used) / tile_rows;
}

template <typename Item> static bool allocate(Item *&items, size_t count)
{
    return (items = static_cast<Item *>(cuda_alloc(count * sizeof(Item))));
}

bool cuda_expert_scratch_alloc(expert_scratch *s, const backend_limits *l)
{
    int n_picks = max_expert_picks(l);
    s->n_experts = l->n_experts;
    return allocate(s->tiles, count_tiles(n_picks, MAX_EXPERTS, MIN_TILE_ROWS)) &&
           allocate(s->counts, CEIL_DIV(n_picks, BLOCK_PICKS) * SORT_THREADS) &&
           allocate(s->n_claimed, N_PRODUCTS) && allocate(s->picks, n_picks) && allocate(s->slots, n_picks) &&
           allocate(s->hidden, (size_t)n_picks * l->expert_width) &&
           (l->max_guests || allocate(s->results, (size_t)n_picks * l->width)) &&
           cuda_coded_rows_grow(&s->coded_in, l->max_guests ? l->max_guests : l->max_rows, 1, l->width) &&
           cuda_coded_rows_grow(&s->coded_hidden, n_picks, 1, l->expert_width);
}

void cuda_expert_scratch_free(const expert_scratch *s)
{
    void *parts[] = {s->tiles,   s->counts,         s->picks,
                     s->slots,   s->n_claimed,      s->hidden,
                     s->results, s->coded_in.codes, s->coded_hidden.codes};
    for (void *part : parts)
        cudaFree(part);
}

static matmul_op dense_rows(const matrix *weights, const bf16 *in, int n_rows)
{
    matmul_op op = {};
    op.weights = weights;
    op.in = in;
    op.n_rows = n_rows;
    op.in_stride = weights->n_in;
    op.out_stride = weights->n_out;
    return op;
}

/* These two are for the first product. */
static row_groups sort_picks(const moe_experts_op *op, int n_likely_picks, int n_experts, int32_t *cleared,
                             const expert_scratch *scratch, cudaStream_t stream)
{
    int n_picks = op->n_rows * op->n_chosen, n_held = op->down->count,
        n_blocks = CEIL_DIV(n_picks, BLOCK_PICKS);
    row_groups groups = {};
    groups.tiles = scratch->tiles;
    groups.in_rows = scratch->picks;
    groups.tile_rows = cuda_tile_rows(op->gate_up, n_likely_picks, n_experts);
    groups.mean_rows = n_likely_picks / n_experts;
    groups.n_tiles = count_tiles(n_picks, n_held, groups.tile_rows);
    sort_job job = {op->ids,        scratch->counts, scratch->picks, scratch->slots,   scratch->n_claimed,
                    scratch->tiles, n_picks,         groups.n_tiles, groups.tile_rows, op->first_expert,
                    n_held,         cleared};
    if (n_blocks > 1)
        launch(count_kernel, n_blocks, SORT_THREADS, 0, stream, job);
    launch(sort_kernel, n_blocks, SORT_THREADS, 0, stream, job);
    return groups;
}

static row_groups group_picks(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream)
{
    int n_picks = op->n_rows * op->n_chosen;
    if (op->n_rows > 1 && 4 * n_picks > scratch->n_experts)
        return sort_picks(op, n_picks, scratch->n_experts, nullptr, scratch, stream);
    /* Few would share an expert, and those meet in the cache. */
    row_groups groups = {};
    groups.matrices = op->ids;
    groups.first_matrix = op->first_expert;
    groups.n_tiles = n_picks;
    groups.tile_rows = 1;
    return groups;
}

/* `result_rows` are as row_groups' `out_rows`. */
static void multiply_picks(const moe_experts_op *op, row_groups groups, bf16 *results,
                           const int32_t *result_rows, const expert_scratch *scratch, cudaStream_t stream)
{
    groups.slots_per_input = op->n_chosen;
    groups.just_listed = true;
    groups.biases = op->gate_up_bias;
    groups.n_claimed = scratch->n_claimed;
    matmul_op gate_up = dense_rows(op->gate_up, op->in, op->n_rows);
    gate_up.coded_in = op->coded_in;
    gate_up.activated = scratch->hidden;
    gate_up.activation = op->activation;
    if (op->down->format.fp8_inputs)
        gate_up.coded_activated = scratch->coded_hidden;
    matmul_op down = dense_rows(op->down, scratch->hidden, op->n_rows * op->n_chosen);
    down.out = results;
    if (cuda_product(&gate_up, &groups, &scratch->coded_in, stream))
        down.coded_in = scratch->coded_hidden;

    groups.out_rows = result_rows;
    groups.in_rows = nullptr;
    groups.slots_per_input = 1;
    groups.just_listed = false;
    groups.biases = op->down_bias;
    groups.n_claimed++;
    cuda_product(&down, &groups, &scratch->coded_hidden, stream);
}

void cuda_moe_guests(const moe_guests_op *op, const expert_scratch *scratch, cudaStream_t stream)
{
    const moe_experts_op *e = &op->experts;
    if (e->n_rows == 0)
        return;
    multiply_picks(
        e, sort_picks(e, op->n_likely_picks, e->down->count, const_cast<int32_t *>(e->ids), scratch, stream),
        e->out, scratch->picks, scratch, stream);
}

void cuda_moe_experts(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream)
{
    if (op->n_rows == 0)
        return;
    row_groups groups = group_picks(op, scratch, stream);
    multiply_picks(op, groups, scratch->results, nullptr, scratch, stream);
    moe_combine_op sum = {};
    sum.weights = op->weights;
    sum.shared = op->shared;
    sum.shared_weights = op->shared_weights;
    sum.out = op->out;
    sum.n_rows = op->n_rows;
    sum.n_chosen = op->n_chosen;
    sum.width = op->down->n_out;
    const int32_t *slots = groups.tiles ? scratch->slots : nullptr;
    combine_job job = {sum, scratch->results, op->ids, slots, op->first_expert, op->down->count};
    if (op->norm)
        launch(combine_norm_kernel, job.n_rows, norm_threads(job.width), job.width * sizeof(bf16), stream,
               job, *op->norm);
    else
        launch_combine(job, stream);
}
