/* Rows at real models' widths, as Hopper's kernels for latent and sparse attention find and keep them. */
#pragma once

#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int KEYS = PAGE_TOKENS, ADDERS = 2 * GROUP_THREADS;
constexpr int PANEL_BYTES = KEYS * LINE_BYTES, LATENT_PANELS = MAX_LATENT_RANK / LINE_ITEMS;

/* An fp8_row whose sizes the compiler knows. Without coded channels it is a row of BF16. */
template <int N_CODED_, int GROUP_, int N_PLAIN_> struct fixed_row {
    static constexpr int N_CODED = N_CODED_, GROUP = GROUP_, N_PLAIN = N_PLAIN_;
    static constexpr int PLAIN_AT = N_CODED + ROUND_UP(N_CODED / GROUP * 4, FP8_ROW_ALIGN);
    static constexpr int BYTES = PLAIN_AT + N_PLAIN * sizeof(bf16);

    static bool describes(const paged_kv &kv)
    {
        return kv.row_width == N_CODED + N_PLAIN && kv.fp8.n_coded == N_CODED &&
               (!N_CODED || kv.fp8.group_width == GROUP);
    }
};

/* The latent's panels, then one of rotary channels, if any. */
struct key_tile {
    char *base;

    DEVICE int offset(int down, int across)
    {
        return down * LINE_BYTES + across / LINE_ITEMS * PANEL_BYTES;
    }

    __device__ char *at(unsigned row, unsigned column) const
    {
        return base + column / LINE_ITEMS * PANEL_BYTES + piece_offset(row, column % LINE_ITEMS / 8);
    }
};

/* Adds a tile's values, from the address `values` on, by the panel of `weights`. */
template <int PARTS, int PIECES>
DEVICE void add_weighed(float (&sums)[PARTS][PIECES][4], uint32_t weights, uint32_t values)
{
    uint64_t of_weights = describe_lines(weights), of_values = describe_lines(values, PANEL_BYTES);
    unrolled<PARTS>([&](int part) { pin(sums[part]); });
    group_begin();
    unrolled<KEYS / MMA_SIDE, PARTS>([&](int step, int part) {
        group_mma<true>(sums[part], of_weights + (step * MMA_SIDE * 2 >> 4),
                        of_values + (key_tile::offset(step * MMA_SIDE, part * PIECES * 8) >> 4));
    });
    group_finish();
    unrolled<PARTS>([&](int part) { pin(sums[part]); });
}

/* Read anew each time, or the compiler would keep every address that follows from it in a register. */
DEVICE unsigned thread_now()
{
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}
