/* On Hopper, a prompt's row attends to each span of keys afresh, and the spans' states are then folded
 * together from its last span to the first. Spans lie at fixed positions, so no bit depends on whether one
 * block takes them in turn or several take them at once (as in Flash-Decoding). */
#pragma once

#include "backend/cuda/attention/tiles.cuh"

constexpr int SPAN_KEYS = 8192;

/* A block that goes on to the next span of its rows takes this from its job's index. */
constexpr int LAP_BITS = 19, LAP_STEP = 1 << LAP_BITS;

/* Where the states of a tile's spans so far wait for the next. */
struct span_slots {
    static constexpr int WARPS = 8;
    float4 *states; /* [slots, WARPS, 1 + pieces, lanes] */
    int *n_folded;  /* [slots, WARPS], which a launch leaves at 0 */
};

/* One warp's turn at a slot. */
struct span_relay {
    span_slots slots;
    int slot, lap; /* The lap counts the spans that were folded before this one. */
    bool goes_on, crosses_blocks;

    __device__ void await_turn(int *n_folded) const
    {
        for (int seen = 0; seen != lap;)
            seen = (int)load_acquiring(n_folded);
    }

    __device__ void end_turn(int *n_folded) const
    {
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(n_folded), "r"(goes_on ? lap + 1 : 0)
                         : "memory");
    }

    /* A span in which a row saw no key leaves its bits alone. */
    template <int PARTS, int PIECES>
    __device__ __forceinline__ void fold(int warp, float (&peak)[2], float (&mass)[2],
                                         float (&sums)[PARTS][PIECES][4]) const
    {
        int place = slot * span_slots::WARPS + warp;
        float4 *state = slots.states + place * (1 + PARTS * PIECES) * WARP + threadIdx.x % WARP;
        if (lap > 0) {
            if (crosses_blocks)
                await_turn(slots.n_folded + place);
            float4 stats = __ldcg(state);
            float own[2] = {}, later[2] = {};
            auto join = [&](float sum, float kept, int half) {
                return fmaf(sum, own[half], __fmul_rn(kept, later[half]));
            };
            unrolled<2>([&](int half) {
                float later_peak = half ? stats.y : stats.x, best = fmaxf(peak[half], later_peak);
                own[half] = power_of_two(peak[half] - best), later[half] = power_of_two(later_peak - best);
                peak[half] = best;
                mass[half] = join(mass[half], half ? stats.w : stats.z, half);
            });
            unrolled<PARTS, PIECES>([&](int part, int piece) {
                float4 kept = __ldcg(state + (1 + part * PIECES + piece) * WARP);
                float(&sum)[4] = sums[part][piece];
                sum[0] = join(sum[0], kept.x, 0), sum[1] = join(sum[1], kept.y, 0);
                sum[2] = join(sum[2], kept.z, 1), sum[3] = join(sum[3], kept.w, 1);
            });
        }
        if (goes_on) {
            __stcg(state, {peak[0], peak[1], mass[0], mass[1]});
            unrolled<PARTS, PIECES>([&](int part, int piece) {
                const float(&sum)[4] = sums[part][piece];
                __stcg(state + (1 + part * PIECES + piece) * WARP, {sum[0], sum[1], sum[2], sum[3]});
            });
        }
        if (crosses_blocks && (lap > 0 || goes_on))
            end_turn(slots.n_folded + place);
    }
};
