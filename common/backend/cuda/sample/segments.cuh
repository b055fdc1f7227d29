/* A row of logits in segments, each of which one warp holds in registers, edits and sums up. Segments lie at
 * fixed tokens, so the bits do not depend on how they are shared out. */
#pragma once

#include "backend/cuda/runtime/device.cuh"

constexpr int LANE_TOKENS = 16, SEGMENT_TOKENS = WARP * LANE_TOKENS;
constexpr int NO_TOKEN = INT32_MAX;

struct candidate {
    float logit;
    int token;

    __device__ bool beats(const candidate &other) const
    {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

DEVICE candidate warp_best(candidate best)
{
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        candidate other = {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                           __shfl_xor_sync(ALL_LANES, best.token, distance)};
        best = other.beats(best) ? other : best;
    }
    return best;
}

DEVICE int token_at(int segment, int index)
{
    return segment * SEGMENT_TOKENS + index * WARP + threadIdx.x % WARP;
}

/* A token that is masked out, or lies past the vocabulary, reads as NaN, which loses every comparison. */
struct logit_row {
    const float *logits;
    int vocab;
    const sample_rule *rule = nullptr; /* without one, the logits are unedited */
    const logit_edit *edits = nullptr;
    const uint32_t *history = nullptr, *mask = nullptr;

    __device__ logit_row edited_by(const sample_op &op, const sample_rule *by) const
    {
        return {logits,
                vocab,
                by,
                op.edits + by->first_edit,
                sample_history_of(&op, by),
                sample_mask_of(&op, by)};
    }

    __device__ __forceinline__ void load(float (&own)[LANE_TOKENS], int segment) const
    {
        unrolled<LANE_TOKENS>(
            [&](int i) { own[i] = token_at(segment, i) < vocab ? logits[token_at(segment, i)] : NAN; });
    }

    __device__ __forceinline__ void edit(float (&own)[LANE_TOKENS], int segment) const
    {
        if (!rule)
            return;
        if (rule->n_edits > 0)
            add_biases(own, segment);
        if (history)
            penalize(own, segment);
        if (mask)
            unrolled<LANE_TOKENS>([&](int i) {
                int token = min(token_at(segment, i), vocab - 1);
                own[i] = mask[token / 32] >> token % 32 & 1 ? own[i] : NAN;
            });
    }

  private:
    __device__ __forceinline__ void add_biases(float (&own)[LANE_TOKENS], int segment) const
    {
        int first = 0, n_edits = rule->n_edits;
        for (int end = n_edits; first < end;) {
            int middle = (first + end) / 2;
            if (edits[middle].token < segment * SEGMENT_TOKENS)
                first = middle + 1;
            else
                end = middle;
        }
#pragma unroll 1
        for (; first < n_edits && edits[first].token < (segment + 1) * SEGMENT_TOKENS; first++) {
            logit_edit next = edits[first];
            unrolled<LANE_TOKENS>(
                [&](int i) { own[i] = next.token == token_at(segment, i) ? own[i] + next.bias : own[i]; });
        }
    }

    __device__ __forceinline__ void penalize(float (&own)[LANE_TOKENS], int segment) const
    {
        sample_penalties penalties = rule->penalties;
        uint32_t seen[LANE_TOKENS];
        unrolled<LANE_TOKENS>([&](int i) { seen[i] = history[min(token_at(segment, i), vocab - 1)]; });
#pragma unroll 1
        for (int back = 0; back < penalties.n_drafts; back++) {
            int draft = rule[-back].penalties.draft;
            unrolled<LANE_TOKENS>(
                [&](int i) { seen[i] += token_at(segment, i) == draft ? SEEN_GENERATED : 0; });
        }
        unrolled<LANE_TOKENS>([&](int i) { own[i] = sample_penalize(&penalties, seen[i], own[i]); });
    }
};

struct segment_summary {
    float peak = -INFINITY,
          mass = 0; /* of the unedited logits: the largest, and the sum of exp(logit - peak) */
    int finite = true;
    candidate best = {-INFINITY, NO_TOKEN}; /* of the edited logits */
    candidate winner = {NAN, NO_TOKEN}; /* of an unfiltered draw among these tokens, with its edited logit */
};

/* The noise is below -log(u), which the leading zeros of u bound: most tokens need no logarithm. */
DEVICE float noise_bound(uint64_t stream, int token)
{
    return (__clzll(random_at(stream, token)) + 1) * 0.7f;
}

/* The Gumbel-max trick: the winner of the whole row is also the winner of its segment. `largest` is finite.
 */
DEVICE candidate draw_in_segment(const float (&own)[LANE_TOKENS], int segment, float largest,
                                 float temperature, uint64_t stream)
{
    auto noisy = [&](candidate c) {
        return sample_noise(stream, c.token) - (largest - c.logit) / temperature;
    };
    float bounds[LANE_TOKENS], highest = -INFINITY;
    float coolness =
        __frcp_rd(temperature); /* Rounded down, it still gives upper bounds, with no division. */
    candidate favourite = {-INFINITY, 0};
    unrolled<LANE_TOKENS>([&](int i) {
        bounds[i] = noise_bound(stream, token_at(segment, i)) - __fmul_rd(largest - own[i], coolness);
        if (bounds[i] > highest)
            highest = bounds[i], favourite = {own[i], token_at(segment, i)};
    });
    float to_beat = warp_max(noisy(favourite)), logit = NAN;
    candidate best = {-INFINITY, NO_TOKEN};
    unrolled<LANE_TOKENS>([&](int i) {
        if (!(bounds[i] >= to_beat))
            return;
        candidate scored = {noisy({own[i], token_at(segment, i)}), token_at(segment, i)};
        if (scored.beats(best))
            best = scored, logit = own[i];
    });
    int token = warp_best(best).token;
    return {__shfl_sync(ALL_LANES, logit, token % WARP), token};
}

DEVICE bool has_filter(const sample_rule *rule, int vocab)
{
    return rule->min_p > 0 || (rule->top_k > 0 && rule->top_k < vocab) || rule->top_p < 1;
}

DEVICE segment_summary sum_up_segment(const logit_row &row, int segment, uint64_t stream, bool needs_mass)
{
    const sample_rule *rule = row.rule;
    float own[LANE_TOKENS];
    row.load(own, segment);
    segment_summary out;
    unrolled<LANE_TOKENS>([&](int i) {
        out.peak = fmaxf(out.peak, own[i]);
        out.finite &= own[i] < INFINITY || token_at(segment, i) >= row.vocab;
    });
    out.peak = warp_max(out.peak);
    out.finite = __all_sync(ALL_LANES, out.finite);
    if (needs_mass) {
        unrolled<LANE_TOKENS>([&](int i) { out.mass += own[i] > -INFINITY ? __expf(own[i] - out.peak) : 0; });
        out.mass = warp_sum(out.mass);
    }
    row.edit(own, segment);
    unrolled<LANE_TOKENS>([&](int i) {
        candidate next = {own[i], token_at(segment, i)};
        out.best = next.beats(out.best) ? next : out.best;
    });
    out.best = warp_best(out.best);
    if (rule->temperature > 0 && !has_filter(rule, row.vocab) && isfinite(out.best.logit))
        out.winner = draw_in_segment(own, segment, out.best.logit, rule->temperature, stream);
    return out;
}
