/* Rotary angles, and the kernel that writes KV. */
#include "backend/cuda/attention/heads.cuh"
#include "backend/cuda/kernels.h"

static __global__ void rope_angles_kernel(rope_angles_op op)
{
    await_inputs();
    float *out = op.out + (int64_t)blockIdx.x * 2 * op.n_pairs;
    for (int pair = threadIdx.x; pair < op.n_pairs; pair += blockDim.x) {
        float sine, cosine;
        sincosf((float)rope_position(&op, blockIdx.x, pair) * op.frequencies[pair], &sine, &cosine);
        out[pair] = cosine * op.scale;
        out[op.n_pairs + pair] = sine * op.scale;
    }
}

void cuda_rope_angles(const rope_angles_op *op, cudaStream_t stream)
{
    launch(rope_angles_kernel, op->n_rows, 64, 0, stream, *op);
}

constexpr int BLOCK_TASKS = 8;

/* From so many rows on, heads share the loads of their weights and angles. Fewer need all the warps. */
constexpr int MANY_ROWS = 128;

struct write_params {
    kv_write_op op;
    int head_steps[MAX_KV_SPANS]; /* from one head of a span to the next */
    unsigned row_tasks;
};

/* Half a warp's task is up to HEADS heads of one span of one row, each of up to STEPS steps. */
template <int HEADS, int STEPS>
static __global__ void __launch_bounds__(HEAD_LANES *BLOCK_TASKS)
    kv_write_kernel(const __grid_constant__ write_params p)
{
    const kv_write_op &op = p.op;
    unsigned index = blockIdx.x * BLOCK_TASKS + threadIdx.y;
    int64_t row = index / p.row_tasks;
    int first_head = index % p.row_tasks * HEADS, s = 0;
    for (; s + 1 < op.n_spans && first_head >= op.spans[s].n_heads; s++)
        first_head -= ROUND_UP(op.spans[s].n_heads, HEADS);
    const kv_span span = op.spans[s];
    int n_heads = row < op.n_rows ? span.n_heads - first_head : 0, step = p.head_steps[s];
    bf16 *heads = span.rows + row * span.stride + first_head * step;

    await_inputs();
    bool is_cached = n_heads > 0 && span.cache_column != NOT_CACHED;
    int position = is_cached ? op.kv.positions[row] : NO_POSITION;
    head_rule<STEPS> rule(op, span, row, n_heads > 0);
    head_bits<STEPS> bits[HEADS];
    unrolled<HEADS>([&](int head) { bits[head] = rule.load(heads + head * step, head < n_heads); });
    char *cached = position == NO_POSITION ? nullptr : kv_row_at(&op.kv, row, position);
    unrolled<HEADS>([&](int head) { rule.transform(bits[head]); });

    const fp8_row &f = op.kv.fp8;
    int column = span.cache_column + first_head * span.head_dim;
    bool is_coded = cached && column < f.n_coded;
    bf16 *to = !is_cached            ? heads
               : cached && !is_coded ? reinterpret_cast<bf16 *>(cached + fp8_row_plain_at(&f, column))
                                     : nullptr;
    unrolled<HEADS>([&](int head) {
        if (to && head < n_heads)
            rule.store(bits[head], bytes_from{to + head * step});
    });
    if (!__any_sync(ALL_LANES, is_coded))
        return;
    int group = column / f.group_width; /* Where a span has several heads, each is one group. */
    unrolled<HEADS>([&](int head) {
        head_codes<STEPS> coded = rule.encode(bits[head]);
        if (is_coded && head < n_heads)
            rule.store(coded, bytes_from{cached + (group + head) * f.group_bytes},
                       reinterpret_cast<float *>(cached + f.scales_at) + group + head);
    });
}

template <int HEADS, int STEPS> static void launch_kv_write(write_params p, cudaStream_t stream)
{
    if (HEADS > 1 && p.op.n_rows < MANY_ROWS)
        return launch_kv_write<1, STEPS>(p, stream);
    for (int s = 0; s < p.op.n_spans; s++)
        p.row_tasks += CEIL_DIV(p.op.spans[s].n_heads, HEADS);
    launch(kv_write_kernel<HEADS, STEPS>, CEIL_DIV(p.op.n_rows * p.row_tasks, BLOCK_TASKS),
           dim3(HEAD_LANES, BLOCK_TASKS), 0, stream, p);
}

/* Of heads that are only rotated in place, the other channels need not move. */
static kv_span changed_channels(kv_span span, int n_pairs)
{
    CHECK(span.head_dim % WIDTH_ALIGN == 0 && span.head_dim <= MAX_LATENT_RANK);
    CHECK(span.rotate_from == NOT_ROTATED || (span.rotate_from % 8 == 0 && n_pairs % 4 == 0));
    if (span.cache_column == NOT_CACHED && !span.norm && span.rotate_from != NOT_ROTATED && n_pairs > 0) {
        span.rows += span.rotate_from;
        span.head_dim = 2 * n_pairs;
        span.rotate_from = 0;
    }
    return span;
}

/* Writes the spans whose changed channels are more than `above`, and at most `most`. */
static void write_spans(const kv_write_op *op, int above, int most, cudaStream_t stream)
{
    write_params p = {*op};
    int widest = p.op.n_spans = 0;
    for (const kv_span *whole = op->spans; whole < op->spans + op->n_spans; whole++) {
        kv_span span = changed_channels(*whole, op->n_pairs);
        if (span.head_dim <= above || span.head_dim > most)
            continue;
        p.head_steps[p.op.n_spans] = whole->head_dim;
        p.op.spans[p.op.n_spans++] = span;
        widest = MAX(widest, span.head_dim);
    }
    if (widest <= HEAD_STEP)
        launch_kv_write<4, 1>(p, stream);
    else if (widest <= 2 * HEAD_STEP)
        launch_kv_write<4, 2>(p, stream);
    else
        launch_kv_write<2, MAX_LATENT_RANK / HEAD_STEP>(p, stream);
}

/* A channel meets the same arithmetic in each of the kernels. With many rows, narrow heads have a launch of
 * their own, since they would leave most of a wide kernel idle. */
void cuda_kv_write(const kv_write_op *op, cudaStream_t stream)
{
    int narrow = op->n_rows < MANY_ROWS ? 0 : HEAD_STEP;
    write_spans(op, 0, narrow, stream);
    write_spans(op, narrow, MAX_LATENT_RANK, stream);
}
