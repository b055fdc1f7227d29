/* Sparse attention on Hopper, at real models' widths: a persistent, warp-specialised FlashAttention in which
 * a job is 64 heads of one token.
 *
 * A loader gathers tiles of keys from where they lie. A scorer multiplies each by the queries, and turns the
 * scores into weights. Two adders, each for half of the channels, add up the values. Tiles pass through two
 * stages without regard to jobs, so one job's start overlaps the end of the one before. */
#include "backend/cuda/attention/sparse_adder.cuh"
#include "backend/cuda/attention/sparse_scorer.cuh"
#include "backend/cuda/attention/splits.cuh"
#include "backend/cuda/product/product.h"

constexpr int GROUPS = 4, THREADS = GROUPS * GROUP_THREADS;
constexpr int ADDER_REGISTERS = 160, SCORER_REGISTERS = 88, LOADER_REGISTERS = 104;

/* For each tile of heads. A lone row is quicker in narrow parts, but each costs a batch about three tiles. */
constexpr int PART_TILES = 5;

template <typename Shape> DEVICE void load_keys(job_list &jobs, sparse_memory<Shape> &shared)
{
    const sparse_attention_op &op = jobs.p.op;
    bool is_generated = jobs.p.first_row < op.at.n_decode_rows;
    key_walk walk = {jobs, is_generated ? kv_row_bytes(&op.cached) - op.cached.gap_bytes : 0};
    typename Shape::feed feed = {};
    walk.advance();
    feed.begin(walk);
    for (unsigned tile = 0; walk.job.exists(); tile++) {
        walk.advance();
        shared.queue.await_room(tile);
        feed.fill(shared.tiles[tile % STAGES], shared.queue.filled[tile % STAGES], walk);
    }
    copy_commit();
    copy_wait<0>();
}

template <typename Shape>
static __global__ void __launch_bounds__(THREADS, 1) sparse_kernel(const __grid_constant__ sparse_params p)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char sparse_bytes[];
        auto &shared = *reinterpret_cast<sparse_memory<Shape> *>(sparse_bytes);
        if (threadIdx.x == 0) {
            shared.queue.open();
            unrolled<STAGES>([&](int stage) { shared.weighed[stage].open(GROUP_THREADS); });
            shared.queries_loaded.open();
            publish_to_groups();
        }
        job_list jobs = {p};
        bool has_jobs = jobs.find_more(); /* Positions are older than any kernel nearby. */
        __syncthreads();
        await_inputs();
        if (!has_jobs)
            return;
        int group = warp_index() / 4;
        if (group < 2) {
            use_registers<ADDER_REGISTERS, GROUPS>();
            adder<Shape>{p, shared}.run();
        } else if (group == 2) {
            use_registers<SCORER_REGISTERS, GROUPS>();
            scorer<Shape>{p, shared}.run(jobs);
        } else {
            use_registers<LOADER_REGISTERS, GROUPS>();
            load_keys(jobs, shared);
        }
    }
}

/* The grid is rows by heads, and a thread takes eight channels. */
constexpr int HEAD_THREADS = MAX_LATENT_RANK / 8, JOINED_HEADS = 2;

static __global__ void __launch_bounds__(HEAD_THREADS *JOINED_HEADS)
    join_parts_kernel(const __grid_constant__ sparse_params p)
{
    int row = p.first_row + blockIdx.x, n_parts = count_parts(p, sparse_n_keys(&p.op, row));
    await_inputs();
    for (int head = blockIdx.y * JOINED_HEADS + threadIdx.y; n_parts > 1 && head < p.op.n_heads;
         head += gridDim.y * JOINED_HEADS) {
        float2 stats[MAX_SPARSE_PARTS];
        uint4 parts[MAX_SPARSE_PARTS];
        float peak = NO_PEAK, mass = 0, sums[8] = {};
        unrolled<MAX_SPARSE_PARTS>([&](int part) {
            size_t item = ((size_t)part * p.n_rows + blockIdx.x) * p.op.n_heads + head;
            stats[part] = part < n_parts ? p.stats[item] : float2{NO_PEAK, 0};
            parts[part] = part < n_parts
                              ? reinterpret_cast<const uint4 *>(p.parts)[item * HEAD_THREADS + threadIdx.x]
                              : uint4{};
        });
        unrolled<MAX_SPARSE_PARTS>([&](int part) { peak = fmaxf(peak, stats[part].x); });
        unrolled<MAX_SPARSE_PARTS>([&](int part) {
            float share = stats[part].y * power_of_two(stats[part].x - peak), values[8];
            unpack8(values, parts[part]);
            mass += share;
            unrolled<8>([&](int i) { sums[i] = fmaf(share, values[i], sums[i]); });
        });
        unrolled<8>([&](int i) { sums[i] *= inverse_mass(mass); });
        if (p.op.coded.codes)
            store8_coded(p.op.coded, row, head * MAX_LATENT_RANK + threadIdx.x * 8, pack8(sums));
        else
            store8(p.op.out + ((size_t)row * p.op.n_heads + head) * MAX_LATENT_RANK + threadIdx.x * 8, sums);
    }
}

template <typename Shape> static void launch_jobs(cuda_attention *a, const sparse_params &p)
{
    constexpr int JOIN_BLOCKS = 2048;
    static_assert(sizeof(sparse_memory<Shape>) <= 227 * 1024);
    launch(sparse_kernel<Shape>, MIN(p.max_parts * p.n_rows * p.n_head_tiles, a->n_processors), THREADS,
           sizeof(sparse_memory<Shape>), a->stream, p);
    if (p.max_parts > 1)
        launch(join_parts_kernel,
               dim3(p.n_rows, MIN(CEIL_DIV(p.op.n_heads, JOINED_HEADS), CEIL_DIV(JOIN_BLOCKS, p.n_rows))),
               dim3(HEAD_THREADS, JOINED_HEADS), 0, a->stream, p);
}

/* False unless the cached rows are of this kind. */
template <typename Row> static bool launch_rows(cuda_attention *a, const sparse_attention_op *op)
{
    using shape = sparse_shape<Row>;
    if (!Row::describes(op->cached) || shape::HAS_WINDOW != (op->window > 0) ||
        (op->window ? 2 * op->n_pairs : op->rope_dim) != LINE_ITEMS)
        return false;
    sparse_params p = {};
    cuuint64_t sizes[] = {LINE_ITEMS, (cuuint64_t)op->n_heads, LATENT_PANELS, (cuuint64_t)op->at.n_rows};
    cuuint64_t strides[] = {HEAD_BYTES, LINE_BYTES, op->q_stride * sizeof(bf16)};
    cuuint32_t box[] = {LINE_ITEMS, JOB_HEADS, LATENT_PANELS, 1};
    p.queries = describe_tensor(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, op->q, sizes, strides, box);
    p.op = *op;
    p.op.coded = op->at.n_rows > FEW_ROWS ? op->coded : coded_rows{};
    p.n_head_tiles = CEIL_DIV(op->n_heads, JOB_HEADS);
    p.parts = reinterpret_cast<bf16 *>(a->part_sums);
    p.stats = a->part_stats;

    int most_keys = op->chosen || !op->cached.ratio ? op->window + op->max_chosen : INT32_MAX / 2;
    p.part_tiles = PART_TILES * p.n_head_tiles;
    p.max_parts = MIN(CEIL_DIV(MIN(most_keys, a->max_sparse_keys), p.part_tiles * KEYS), MAX_SPARSE_PARTS);
    int n_cut_rows = p.max_parts > 1 ? op->at.n_decode_rows : 0;
    int most_rows = (int)(a->part_capacity / op->n_heads / p.max_parts);
    for (; p.first_row < n_cut_rows; p.first_row += p.n_rows) {
        CHECK(most_rows > 0);
        p.n_rows = MIN(most_rows, n_cut_rows - p.first_row);
        launch_jobs<shape>(a, p);
    }
    p.max_parts = 1;
    p.n_rows = op->at.n_rows - n_cut_rows;
    launch_jobs<shape>(a, p);
    return true;
}

/* The kernels' bits differ, so only a model's sizes choose between them. */
void cuda_sparse_attention(cuda_attention *attention, const sparse_attention_op *op)
{
    constexpr int RANK = MAX_LATENT_RANK;
    CHECK(op->window || !op->coded.codes);
    if (op->at.n_rows == 0)
        return;
    bool launched = device_has_warp_groups() && op->n_heads >= MMA_SIDE &&
                    (launch_rows<fixed_row<RANK - LINE_ITEMS, WINDOW_FP8_GROUP, LINE_ITEMS>>(attention, op) ||
                     launch_rows<fixed_row<0, WINDOW_FP8_GROUP, RANK>>(attention, op) ||
                     launch_rows<fixed_row<RANK, FP8_LATENT_GROUP, LINE_ITEMS>>(attention, op) ||
                     launch_rows<fixed_row<0, FP8_LATENT_GROUP, RANK + LINE_ITEMS>>(attention, op));
    if (!launched)
        cuda_sparse_by_warps(attention, op);
}
