/* How a warp group of Hopper's multiplies by dequantised weights: 64 columns are made ready in registers
 * while the tensor cores work on the 64 before them. */
#pragma once

#include "backend/cuda/product/stages.cuh"

/* With M = 2, a lane also has the channels half a wide tile after its own. */
template <typename S, bool ONE_WORD = false, int M, int N>
DEVICE void add_dequantized(float (&totals)[M][N][4], const staged_product &job, stage_ring &ring,
                            lane_channels own, int n_steps)
{
    /* The compiler serialises the products if a wide tile's two sets of totals are unfinished at a branch.
     * There, two warp groups hide each other's waits between stages. */
    constexpr bool SPANS_STAGES = M == 1;
    constexpr int HALVES = 2 * S::PANELS * M, PANEL_BYTES = S::GROUPS * M * 64 / 2 * LINE_BYTES;
    const run_finder &finder = job.p.runs;
    int unit = job.p.layout.bytes_of_unit, before = -1;
    packed_places<S::TYPE, ONE_WORD> places(finder, S::PANELS * unit, own);
    packed_half<S::TYPE, ONE_WORD> packed[2];
    uint32_t weights[2][LINE_STEPS][4];
    auto read = [&](int i) {
        int block = i / M / 2, later = i % M * WIDE_CHANNELS / 2;
        if (i == 0)
            ring.await_stage(job.p.groups.in_rows != nullptr);
        packed[i % 2].read(
            places, shared_address(ring.stage()) + block * PANEL_BYTES + later / 2 * LINE_BYTES,
            shared_address(ring.scales()) + (block + later / GROUP_ROWS * S::PANELS) * unit, i / M % 2);
    };
    unrolled<M>([&](int m) { pin(totals[m]); });
    if (SPANS_STAGES)
        read(0);
    for (int n_left = n_steps; n_left-- > 0;) {
        line_steps inputs = steps_of(shared_address(ring.stage()) + S::PANELS * PANEL_BYTES);
        unrolled<HALVES>([&](int i) {
            if (!SPANS_STAGES && i == 0)
                read(0);
            if (i + 1 < HALVES) {
                read(i + 1);
            } else {
                before = ring.index;
                ring.advance();
                if (SPANS_STAGES && n_left > 0)
                    read(0);
            }
            packed[i % 2].dequantize(finder, i / M % 2, weights[i % 2]);
            pin(weights[i % 2]);
            group_begin();
            group_line<DTYPE_BF16, true>(totals[i % M], weights[i % 2], inputs.from_line(i / M * S::ROWS));
            group_finish<1>();
            if (SPANS_STAGES && i == 0)
                ring.free_without_branch(before);
        });
        if constexpr (!SPANS_STAGES) {
            group_wait();
            ring.free(before);
        }
    }
    group_wait();
    unrolled<M>([&](int m) { pin(totals[m]); });
    if (SPANS_STAGES)
        ring.free(before);
}
