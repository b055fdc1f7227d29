/* Rotary angles, and the one kernel that writes KV. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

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

/* Half a warp takes a few heads of one span of one row. A lane has eight channels of each step of a head. */
constexpr int HEAD_LANES = 16, BLOCK_TASKS = 8, HEAD_STEP = HEAD_LANES * 8;
static_assert(HEAD_STEP == FP8_LATENT_GROUP);

/* From so many rows on, heads share the loads of their weights and angles. Fewer need all the warps. */
constexpr int MANY_ROWS = 128, SHARING_HEADS = 4;

/* Asks early for what a later step reads, so that the steps' waits for memory overlap. */
DEVICE void prefetch(const float *items, int n_items)
{
    for (int i = threadIdx.x * 8; i < n_items; i += HEAD_STEP)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(items + i) : "memory");
}

template <typename Vector, typename Item> DEVICE Vector load_as(const Item *from)
{
    return *reinterpret_cast<const Vector *>(from);
}

DEVICE float4 unpack_four(uint2 bits)
{
    float2 low = unpack_bf16(bits.x), high = unpack_bf16(bits.y);
    return {low.x, low.y, high.x, high.y};
}

DEVICE float add_squares(float sum, uint2 bits)
{
    float4 x = unpack_four(bits);
    return fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
}

DEVICE float4 normalize(uint2 bits, float scale, float4 weight)
{
    float4 x = unpack_four(bits);
    return {weight.x * (x.x * scale), weight.y * (x.y * scale), weight.z * (x.z * scale),
            weight.w * (x.w * scale)};
}

/* What happens to four adjacent channels, in every head of a span. */
struct channel_rule {
    bool rotated = false;
    int partner = 0; /* where the other halves of their pairs are, unless pairs are adjacent */
    float4 weight = {1, 1, 1, 1}, partner_weight = {1, 1, 1, 1}, cosine = {}, sine = {};
    float sign = 1; /* of the sines */

    __device__ __forceinline__ void load(const kv_write_op &op, const kv_span &span, const float *angles,
                                         int column)
    {
        int n_pairs = op.n_pairs, at = column - span.rotate_from;
        rotated = span.rotate_from != NOT_ROTATED && at >= 0 && at < 2 * n_pairs;
        if (span.norm)
            weight = load_as<float4>(span.norm + column);
        if (rotated && op.adjacent_pairs) {
            float2 c = load_as<float2>(angles + at / 2), s = load_as<float2>(angles + n_pairs + at / 2);
            cosine = {c.x, c.x, c.y, c.y};
            sine = {s.x, s.x, s.y, s.y};
        } else if (rotated) {
            bool first = at < n_pairs;
            partner = first ? column + n_pairs : column - n_pairs;
            sign = first ? -1 : 1;
            cosine = load_as<float4>(angles + (first ? at : at - n_pairs));
            sine = load_as<float4>(angles + (first ? at + n_pairs : at));
            if (span.norm)
                partner_weight = load_as<float4>(span.norm + partner);
        }
    }

    /* A lane reads its partners from `head` and normalises them again, which is cheaper than an exchange. */
    __device__ __forceinline__ uint2 apply(uint2 bits, const bf16 *head, float scale, bool adjacent) const
    {
        float4 x = normalize(bits, scale, weight);
        if (rotated) {
            float4 y = adjacent ? float4{-x.y, x.x, -x.w, x.z}
                                : normalize(load_as<uint2>(head + partner), sign * scale, partner_weight);
            x = {fmaf(x.x, cosine.x, y.x * sine.x), fmaf(x.y, cosine.y, y.y * sine.y),
                 fmaf(x.z, cosine.z, y.z * sine.z), fmaf(x.w, cosine.w, y.w * sine.w)};
        }
        return {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)};
    }
};

/* NULL for a padding row. */
DEVICE char *cache_row(const paged_kv &kv, int64_t row)
{
    int position = kv.positions[row];
    return position == NO_POSITION ? nullptr : kv_row_at(&kv, row, position);
}

DEVICE uint32_t largest_magnitude(uint4 bits)
{
    auto of_pair = [](uint32_t pair) { return max(fp8_magnitude(pair), fp8_magnitude(pair >> 16)); };
    return max(max(of_pair(bits.x), of_pair(bits.y)), max(of_pair(bits.z), of_pair(bits.w)));
}

DEVICE uint32_t encode_four(uint2 bits, float inverse)
{
    float4 x = unpack_four(bits);
    auto code = [&](float item) -> uint32_t { return e4m3_from_float(item * inverse); };
    return code(x.x) | code(x.y) << 8 | code(x.z) << 16 | code(x.w) << 24;
}

/* As fp8_row_store, for a head that starts `group`. Every lane of the warp calls this; channels past the
 * head's end are zero, and a `head_dim` of 0 writes nothing. */
template <int STEPS>
DEVICE void store_coded(const fp8_row &f, char *row, int group, const uint4 (&head)[STEPS], int head_dim)
{
    bool one_group = head_dim <= f.group_width;
    uint32_t largest[STEPS], overall = 0;
    unrolled<STEPS>([&](int step) {
        largest[step] = warp_max<HEAD_LANES>(largest_magnitude(head[step]));
        overall = max(overall, largest[step]);
    });
    unrolled<STEPS>([&](int step) {
        int column = step * HEAD_STEP + threadIdx.x * 8;
        if (column >= head_dim)
            return;
        float scale = fp8_scale(one_group ? overall : largest[step]), inverse = __frcp_rn(scale);
        uint4 bits = head[step];
        *reinterpret_cast<uint2 *>(row + group * f.group_bytes + column) = {
            encode_four({bits.x, bits.y}, inverse), encode_four({bits.z, bits.w}, inverse)};
        if (one_group ? column == 0 : threadIdx.x == 0)
            reinterpret_cast<float *>(row + f.scales_at)[group + step] = scale;
    });
}

/* Half a warp's work: up to HEADS heads, each of up to STEPS steps. */
template <int HEADS, int STEPS> struct head_task {
    const kv_write_op &op;
    const kv_span &span;
    int first_head, n_heads;
    bf16 *heads;
    uint4 bits[HEADS][STEPS]; /* zeros where there is no channel */

    __device__ bool has(int head, int step) const
    {
        return head < n_heads && column_of(step) < span.head_dim;
    }

    DEVICE int column_of(int step)
    {
        return step * HEAD_STEP + threadIdx.x * 8;
    }

    __device__ __forceinline__ void load()
    {
        unrolled<HEADS, STEPS>([&](int head, int step) {
            if (has(head, step))
                bits[head][step] = load_as<uint4>(heads + head * span.head_dim + column_of(step));
        });
    }

    __device__ __forceinline__ float norm_scale(int head) const
    {
        float squares = 0;
        unrolled<STEPS>([&](int step) {
            uint4 b = bits[head][step];
            squares = add_squares(add_squares(squares, {b.x, b.y}), {b.z, b.w});
        });
        squares = warp_sum<HEAD_LANES>(squares);
        return span.norm ? rsqrtf(squares / span.head_dim + op.eps) : 1;
    }

    __device__ __forceinline__ void transform(const float *angles)
    {
        float scales[HEADS];
        unrolled<STEPS>([&](int step) {
            channel_rule low, high;
            if (has(0, step)) {
                low.load(op, span, angles, column_of(step));
                high.load(op, span, angles, column_of(step) + 4);
            }
            unrolled<HEADS>([&](int head) {
                if (step == 0)
                    scales[head] = norm_scale(head);
                if (!has(head, step))
                    return;
                uint4 &b = bits[head][step];
                const bf16 *from = heads + head * span.head_dim;
                uint2 first = low.apply({b.x, b.y}, from, scales[head], op.adjacent_pairs),
                      second = high.apply({b.z, b.w}, from, scales[head], op.adjacent_pairs);
                b = {first.x, first.y, second.x, second.y};
            });
        });
    }

    /* `row` is the cache's, or NULL. */
    __device__ __forceinline__ void store(char *row) const
    {
        const fp8_row &f = op.kv.fp8;
        int column = span.cache_column + first_head * span.head_dim;
        bool coded = row && column < f.n_coded;
        bf16 *to = span.cache_column == NOT_CACHED ? heads
                   : row && !coded ? reinterpret_cast<bf16 *>(row + fp8_row_plain_at(&f, column))
                                   : nullptr;
        unrolled<HEADS, STEPS>([&](int head, int step) {
            if (to && has(head, step))
                *reinterpret_cast<uint4 *>(to + head * span.head_dim + column_of(step)) = bits[head][step];
        });
        if (!kv_is_fp8(&op.kv) || !__any_sync(ALL_LANES, coded))
            return;
        int group = column / f.group_width; /* Where a span has several heads, each is one group. */
        unrolled<HEADS>([&](int head) {
            store_coded(f, row, group + head, bits[head], coded && head < n_heads ? span.head_dim : 0);
        });
    }
};

template <int HEADS, int STEPS>
static __global__ void __launch_bounds__(HEAD_LANES *BLOCK_TASKS)
    kv_write_kernel(const __grid_constant__ kv_write_op op, unsigned row_tasks)
{
    unsigned index = blockIdx.x * BLOCK_TASKS + threadIdx.y;
    int64_t row = index / row_tasks;
    int first_head = index % row_tasks * HEADS, s = 0;
    for (; s + 1 < op.n_spans && first_head >= op.spans[s].n_heads; s++)
        first_head -= ROUND_UP(op.spans[s].n_heads, HEADS);
    const kv_span &span = op.spans[s];
    bool present = row < op.n_rows;
    const float *angles = op.angles + row * 2 * op.n_pairs;
    head_task<HEADS, STEPS> task = {op,
                                    span,
                                    first_head,
                                    present ? span.n_heads - first_head : 0,
                                    span.rows + row * span.stride + first_head * span.head_dim,
                                    {}};

    if (HEADS == 1 && span.norm)
        prefetch(span.norm, span.head_dim);
    await_inputs();
    if (HEADS == 1 && present && span.rotate_from != NOT_ROTATED)
        prefetch(angles, 2 * op.n_pairs);
    task.load();
    char *cached = present && span.cache_column != NOT_CACHED ? cache_row(op.kv, row) : nullptr;
    task.transform(angles);
    __syncwarp(); /* Partners are read before any channel is rewritten in place. */
    task.store(cached);
}

template <int HEADS, int STEPS> static void launch_kv_write(const kv_write_op *op, cudaStream_t stream)
{
    unsigned row_tasks = 0;
    for (int s = 0; s < op->n_spans; s++)
        row_tasks += CEIL_DIV(op->spans[s].n_heads, HEADS);
    launch(kv_write_kernel<HEADS, STEPS>, CEIL_DIV(op->n_rows * row_tasks, BLOCK_TASKS),
           dim3(HEAD_LANES, BLOCK_TASKS), 0, stream, *op, row_tasks);
}

/* A channel meets the same arithmetic in each of the kernels. */
void cuda_kv_write(const kv_write_op *op, cudaStream_t stream)
{
    int widest = 0;
    for (const kv_span *span = op->spans; span < op->spans + op->n_spans; span++) {
        CHECK(span->head_dim % WIDTH_ALIGN == 0 && span->head_dim <= MAX_LATENT_RANK);
        CHECK(span->rotate_from == NOT_ROTATED || (span->rotate_from % 4 == 0 && op->n_pairs % 4 == 0));
        widest = MAX(widest, span->head_dim);
    }
    if (widest > HEAD_STEP)
        launch_kv_write<1, MAX_LATENT_RANK / HEAD_STEP>(op, stream);
    else if (op->n_rows < MANY_ROWS)
        launch_kv_write<1, 1>(op, stream);
    else
        launch_kv_write<SHARING_HEADS, 1>(op, stream);
}
