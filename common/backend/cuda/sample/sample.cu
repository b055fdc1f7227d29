/* Draws tokens and scores them, one block a row, without sorting.
 *
 * A token's "gap" is -z: how far it lies below the largest logit, over the temperature. Every filter comes
 * down to a limit on the gap, which histograms find. Masses are integers, so their sums do not depend on
 * the order of the atomic additions. Once few tokens are left, they are listed in shared memory and later
 * passes read only the list. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int THREADS = 1024, BIN_BITS = 11, N_BINS = 1 << BIN_BITS, LIST_SIZE = 4096;
constexpr float BINS_PER_UNIT = 64; /* of gap, in the first histogram */
constexpr float MASS_UNIT = 0x1p40f;
static_assert(N_BINS == 2 * THREADS, "each thread scans two bins");

struct candidate {
    float logit;
    int token;

    __device__ bool beats(const candidate &other) const
    {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

constexpr int NO_TOKEN = INT32_MAX;

struct workspace {
    uint32_t bins_low[N_BINS], bins_high[N_BINS]; /* in halves: shared memory has no fast 64-bit addition */
    candidate list[LIST_SIZE], warp_best[WARP];
    uint64_t warp_totals[WARP], found_before;
    int found_bin, n_listed;
};

/* After the workspace comes one bit for each token, set if it is edited or masked out. */
static constexpr size_t shared_bytes(int vocab)
{
    return sizeof(workspace) + CEIL_DIV(vocab, 32) * sizeof(uint32_t);
}
static_assert(shared_bytes(MAX_CUDA_VOCAB) <= ANY_GPU_SHARED_BYTES);

/* The tokens still in the running. Every thread holds the same copy, and calls what takes one. */
struct field {
    workspace *shared;
    const float *logits;
    int vocab;
    const logit_edit *edits = nullptr;
    const uint32_t *mask = nullptr;
    int n_edits = 0;
    float largest = 0, temperature = 1, max_gap = INFINITY;
    int n_listed = -1; /* or how many tokens the list holds */

    __device__ uint32_t *edited() const
    {
        return (uint32_t *)(shared + 1);
    }

    __device__ float gap(float logit) const
    {
        return (largest - logit) / temperature;
    }
};

/* Calls visit(candidate) once for each token, on some thread. */
template <typename Visit> DEVICE void for_each_token(const field &f, Visit visit)
{
    constexpr int BATCH = 16;
    if (f.n_listed >= 0) {
        for (int i = threadIdx.x; i < f.n_listed; i += THREADS)
            visit(f.shared->list[i]);
        return;
    }
    auto visit_unless_edited = [&](float logit, unsigned token) {
        if ((f.n_edits == 0 && !f.mask) || !(f.edited()[token / 32] >> token % 32 & 1))
            visit(candidate{logit, (int)token});
    };
    for (int first = threadIdx.x; first < f.vocab; first += BATCH * THREADS) {
        float logits[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            logits[i] = first + i * THREADS < f.vocab ? f.logits[first + i * THREADS] : 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * THREADS < f.vocab)
                visit_unless_edited(logits[i], first + i * THREADS);
    }
    for (int i = threadIdx.x; f.edits && i < f.n_edits; i += THREADS) {
        int token = f.edits[i].token;
        if (!f.mask || f.mask[token / 32] >> token % 32 & 1)
            visit(candidate{logit_edit_apply(&f.edits[i], f.logits[token]), token});
    }
}

/* Calls visit(candidate, gap) for each token within the limit. NaN is never within it. */
template <typename Visit> DEVICE void for_each_survivor(const field &f, Visit visit)
{
    for_each_token(f, [&](candidate c) {
        float gap = f.gap(c.logit);
        if (gap <= f.max_gap)
            visit(c, gap);
    });
}

DEVICE candidate warp_best(candidate best)
{
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        candidate other = {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                           __shfl_xor_sync(ALL_LANES, best.token, distance)};
        best = other.beats(best) ? other : best;
    }
    return best;
}

/* The best of all that score(candidate) returns, or NO_TOKEN if that is always NaN. */
template <typename Score> DEVICE candidate find_best(const field &f, Score score)
{
    candidate best = {-INFINITY, NO_TOKEN};
    for_each_token(f, [&](candidate c) {
        c.logit = score(c);
        best = c.beats(best) ? c : best;
    });
    best = warp_best(best);
    if (threadIdx.x % WARP == 0)
        f.shared->warp_best[threadIdx.x / WARP] = best;
    __syncthreads();
    best = warp_best(f.shared->warp_best[threadIdx.x % WARP]);
    __syncthreads();
    return best;
}

static __device__ void apply_edits(field &f, const logit_edit *edits, int n_edits, const uint32_t *mask)
{
    for (int i = threadIdx.x; i < CEIL_DIV(f.vocab, 32); i += THREADS)
        f.edited()[i] = mask ? ~mask[i] : 0;
    __syncthreads();
    for (int i = threadIdx.x; i < n_edits; i += THREADS)
        atomicOr(&f.edited()[edits[i].token / 32], 1u << edits[i].token % 32);
    __syncthreads();
    f.edits = edits;
    f.mask = mask;
    f.n_edits = n_edits;
}

/* Lists the survivors, if they fit. */
DEVICE void try_listing(field &f)
{
    if (f.n_listed >= 0)
        return;
    if (threadIdx.x == 0)
        f.shared->n_listed = 0;
    __syncthreads();
    int slot = 0;
    for_each_survivor(f, [&](candidate c, float) {
        if (slot < LIST_SIZE && (slot = atomicAdd(&f.shared->n_listed, 1)) < LIST_SIZE)
            f.shared->list[slot] = c;
    });
    __syncthreads();
    f.n_listed = f.shared->n_listed <= LIST_SIZE ? f.shared->n_listed : -1;
    __syncthreads();
}

DEVICE uint64_t mass_of(float gap)
{
    return __float2ull_rn(__expf(-gap) * MASS_UNIT);
}

/* What the survivors must add up to: `count` tokens, or if that is 0, a share of their mass. */
struct quota {
    int count;
    float share;
};

DEVICE void add_to_bin(workspace *shared, int bin, uint64_t weight)
{
    uint32_t low = weight, high = weight >> 32;
    if (low > 0)
        high += atomicAdd(&shared->bins_low[bin], low) > ~low;
    if (high > 0)
        atomicAdd(&shared->bins_high[bin], high);
}

/* Weighs the survivors by bin_of(gap), which leaves a token out by being negative. */
template <typename BinOf> DEVICE void fill_bins(const field &f, quota q, BinOf bin_of)
{
    for (int bin = threadIdx.x; bin < N_BINS; bin += THREADS)
        f.shared->bins_low[bin] = f.shared->bins_high[bin] = 0;
    __syncthreads();
    uint64_t in_last_bin = 0; /* At a low temperature nearly all tokens would queue for it. */
    for_each_survivor(f, [&](candidate, float gap) {
        int bin = bin_of(gap);
        if (bin < 0)
            return;
        uint64_t weight = q.count > 0 ? 1 : mass_of(gap);
        if (bin == N_BINS - 1)
            in_last_bin += weight;
        else
            add_to_bin(f.shared, bin, weight);
    });
    add_to_bin(f.shared, N_BINS - 1, in_last_bin);
    __syncthreads();
}

/* The first bin at which the running sum reaches `needed`, from which the bins before it are then taken.
 * A `needed` of 0 is first worked out from the quota. */
static __device__ int find_bin(workspace *shared, quota q, uint64_t &needed)
{
    int bin = 2 * threadIdx.x;
    uint64_t first = (uint64_t)shared->bins_high[bin] << 32 | shared->bins_low[bin], total;
    uint64_t second = (uint64_t)shared->bins_high[bin + 1] << 32 | shared->bins_low[bin + 1];
    uint64_t before = block_prefix(first + second, shared->warp_totals, total);
    if (needed == 0) {
        needed = q.count > 0 ? q.count : (uint64_t)ceil((double)q.share * (double)total);
        needed = MAX(MIN(needed, total), 1);
    }
    if (before < needed && needed <= before + first + second) {
        bool in_first = needed <= before + first;
        shared->found_bin = in_first ? bin : bin + 1;
        shared->found_before = in_first ? before : before + first;
    }
    __syncthreads();
    needed -= shared->found_before;
    return shared->found_bin;
}

/* Lowers the limit to the smallest gap that meets the quota. The best token must be a survivor. */
static __device__ __noinline__ field keep_quota(field f, quota q)
{
    /* The first bins are evenly spaced, because gaps crowd into few exponents. */
    uint64_t needed = 0;
    fill_bins(f, q, [](float gap) { return (int)fminf(gap * BINS_PER_UNIT, N_BINS - 1); });
    int bin = find_bin(f.shared, q, needed);
    uint32_t low = __float_as_uint(bin / BINS_PER_UNIT), high = __float_as_uint(f.max_gap);
    if (bin < N_BINS - 1)
        high = min(high, __float_as_uint((bin + 1) / BINS_PER_UNIT) - 1);
    f.max_gap = __uint_as_float(high);
    try_listing(f);

    /* Gaps are not negative, so they sort as their bits do. */
    while (low < high) {
        int shift = max(32 - __clz(high - low) - BIN_BITS, 0);
        fill_bins(f, q, [=](float gap) { return (int)(__float_as_uint(gap) - low) >> shift; });
        low += find_bin(f.shared, q, needed) << shift;
        high = min(high, low + (1u << shift) - 1);
        f.max_gap = __uint_as_float(high);
    }
    return f;
}

/* `top` has the largest logit, which is finite. */
static __device__ __noinline__ int draw(field f, sample_rule rule, candidate top, uint64_t stream)
{
    f.largest = top.logit + 0.0f; /* A gap of -0 would sort last. */
    f.temperature = rule.temperature;
    if (rule.min_p > 0)
        f.max_gap = fabsf(logf(rule.min_p));
    if (rule.top_k > 0 && rule.top_k < f.vocab)
        f = keep_quota(f, {rule.top_k, 0});
    if (rule.top_p < 1)
        f = keep_quota(f, {0, rule.top_p});

    float to_beat = sample_noise(stream, top.token);
    auto score = [&](candidate c) {
        /* The noise is below -log(u), which the leading zeros of u bound: most tokens need no logarithm. */
        float gap = f.gap(c.logit), bound = (__clzll(random_at(stream, c.token)) + 1) * 0.7f;
        if (!(gap <= f.max_gap) || bound - gap < to_beat)
            return -INFINITY;
        float noisy = sample_noise(stream, c.token) - gap;
        to_beat = fmaxf(to_beat, noisy);
        return noisy;
    };
    return find_best(f, score).token;
}

/* `f` is the whole unedited row, and its largest logit is finite. */
static __device__ __noinline__ void write_scores(field f, int token, int n_top, token_scores *scores)
{
    uint64_t mass = 0, total;
    for_each_survivor(f, [&](candidate, float gap) { mass += mass_of(gap); });
    block_prefix(mass, f.shared->warp_totals, total);
    float log_total = logf(total / MASS_UNIT);
    if (threadIdx.x == 0)
        scores->logprob = (f.logits[token] - f.largest) - log_total;
    if (n_top > 0)
        f = keep_quota(f, {n_top, 0});

    candidate last = {INFINITY, -1};
    for (int i = 0; i < n_top; i++) {
        last = find_best(f, [&](candidate c) { return last.beats(c) ? c.logit : NAN; });
        if (threadIdx.x == 0) {
            scores->top_tokens[i] = last.token == NO_TOKEN ? 0 : last.token;
            scores->top_logprobs[i] = (last.logit - f.largest) - log_total;
        }
    }
}

static __global__ void __launch_bounds__(THREADS) sample_kernel(sample_op op)
{
    extern __shared__ workspace sample_workspace[];
    await_inputs();
    int64_t row = blockIdx.x;
    int position = op.positions[row];
    token_scores *scores = op.scores ? op.scores + row : nullptr;
    if (position == NO_POSITION) {
        if (threadIdx.x == 0) {
            op.tokens[row] = 0;
            if (scores)
                *scores = {0, true, {}, {}};
        }
        return;
    }
    sample_rule rule = op.rules[op.rule_of_row ? op.rule_of_row[row] : row];

    field whole = {sample_workspace, op.logits + row * op.stride, op.vocab};
    bool finite = true;
    candidate top = find_best(whole, [&](candidate c) {
        finite &= c.logit < INFINITY;
        return c.logit;
    });
    finite = __syncthreads_and(finite);
    whole.largest = top.logit + 0.0f;

    field edited = whole;
    const uint32_t *mask = sample_mask_of(&op, &rule);
    if (rule.n_edits > 0 || mask) {
        apply_edits(edited, op.edits + rule.first_edit, rule.n_edits, mask);
        top = find_best(edited, [](candidate c) { return c.logit; });
    }
    int token = top.token == NO_TOKEN ? 0 : top.token;
    if (op.masks && rule.forced)
        token = rule.forced - 1;
    else if (rule.temperature > 0 && isfinite(top.logit))
        token = draw(edited, rule, top, sample_stream(rule.seed, position + op.position_offset));

    if (threadIdx.x == 0) {
        op.tokens[row] = token;
        if (scores)
            *scores = {0, finite, {}, {}};
    }
    if (scores && rule.n_top_logprobs >= 0 && isfinite(whole.largest))
        write_scores(whole, token, min(rule.n_top_logprobs, MAX_TOP_LOGPROBS), scores);
}

void cuda_sample(const sample_op *op, cudaStream_t stream)
{
    launch(sample_kernel, op->n_rows, THREADS, shared_bytes(op->vocab), stream, *op);
}

static __global__ void draft_accept_kernel(draft_accept_op op)
{
    await_inputs();
    int group = blockIdx.x * WARP + threadIdx.x;
    if (group < op.n_groups)
        draft_accept_group(&op, group);
}

void cuda_draft_accept(const draft_accept_op *op, cudaStream_t stream)
{
    launch(draft_accept_kernel, CEIL_DIV(op->n_groups, WARP), WARP, 0, stream, *op);
}
