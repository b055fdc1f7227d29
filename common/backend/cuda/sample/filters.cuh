/* One block narrows a row's tokens down, without sorting.
 *
 * A token's "gap" is -z: how far it lies below the largest logit, over the temperature. Every filter comes
 * down to a limit on the gap, which histograms find (radix select). Masses are integers, so their sums do not
 * depend on the order of the atomic additions. Segments whose peak is beyond the limit are not read. Once few
 * tokens are left, they are listed in shared memory and later passes read only the list. */
#pragma once

#include "backend/cuda/sample/segments.cuh"

constexpr int THREADS = 1024, BIN_BITS = 11, N_BINS = 1 << BIN_BITS, LIST_SIZE = 4096;
constexpr float BINS_PER_UNIT = 64; /* of gap, in the first histogram */
constexpr float MASS_UNIT = 0x1p40f;
static_assert(N_BINS == 2 * THREADS, "each thread scans two bins");

struct workspace {
    uint32_t bins_low[N_BINS], bins_high[N_BINS]; /* in halves: shared memory has no fast 64-bit addition */
    candidate list[LIST_SIZE], warp_best[WARP];
    float peaks[THREADS]; /* the largest logit of each segment */
    float warp_masses[WARP], found_peak;
    uint64_t warp_totals[WARP], found_before;
    int found_bin, n_listed;
};

/* The tokens still in the running. Every thread holds the same copy, and calls what takes one. */
struct field {
    workspace *shared;
    logit_row row;
    float largest = 0, temperature = 1, max_gap = INFINITY;
    int n_listed = -1; /* or how many tokens the list holds */

    __device__ int n_segments() const
    {
        return CEIL_DIV(row.vocab, SEGMENT_TOKENS);
    }

    __device__ float gap(float logit) const
    {
        return (largest - logit) / temperature;
    }
};

/* Thread i gives the peak of segment i. */
DEVICE void set_peaks(const field &f, float own)
{
    __syncthreads();
    f.shared->peaks[threadIdx.x] = own;
    __syncthreads();
}

/* Calls visit(candidate, gap) on some thread for each token within the limit. NaN is never within it. */
template <typename Visit> DEVICE void for_each_survivor(const field &f, Visit visit)
{
    auto try_token = [&](candidate c) {
        float gap = f.gap(c.logit);
        if (gap <= f.max_gap)
            visit(c, gap);
    };
    for (int i = threadIdx.x; i < f.n_listed; i += THREADS)
        try_token(f.shared->list[i]);
    for (int segment = threadIdx.x / WARP; f.n_listed < 0 && segment < f.n_segments();
         segment += THREADS / WARP) {
        if (f.gap(f.shared->peaks[segment]) > f.max_gap)
            continue;
        float own[LANE_TOKENS];
        f.row.load(own, segment);
        f.row.edit(own, segment);
        unrolled<LANE_TOKENS>([&](int i) { try_token({own[i], token_at(segment, i)}); });
    }
}

DEVICE candidate block_best(workspace *shared, candidate own)
{
    own = warp_best(own);
    if (threadIdx.x % WARP == 0)
        shared->warp_best[threadIdx.x / WARP] = own;
    __syncthreads();
    own = warp_best(shared->warp_best[threadIdx.x % WARP]);
    __syncthreads();
    return own;
}

/* The survivor with the best score(candidate, gap), or NO_TOKEN if that is always NaN. */
template <typename Score> DEVICE candidate find_best(const field &f, Score score)
{
    candidate best = {-INFINITY, NO_TOKEN};
    for_each_survivor(f, [&](candidate c, float gap) {
        c.logit = score(c, gap);
        best = c.beats(best) ? c : best;
    });
    return block_best(f.shared, best);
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

/* The best `count` tokens are no worse than the peaks of the best `count` segments. */
DEVICE void limit_by_peaks(field &f, int count)
{
    int own = threadIdx.x, n_segments = f.n_segments(), n_better = 0;
    if (own < n_segments) {
        candidate peak = {f.shared->peaks[own], own};
        for (int other = 0; other < n_segments; other++)
            n_better += candidate{f.shared->peaks[other], other}.beats(peak);
        if (n_better == count - 1)
            f.shared->found_peak = peak.logit;
    }
    __syncthreads();
    f.max_gap = fminf(f.max_gap, f.gap(f.shared->found_peak));
    try_listing(f);
}

/* Lowers the limit to the smallest gap that meets the quota. The best token must be a survivor. */
static __device__ __noinline__ field keep_quota(field f, quota q)
{
    if (q.count > 0 && q.count <= f.n_segments())
        limit_by_peaks(f, q.count);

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
