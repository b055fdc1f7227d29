/* How a tile of a product lies in shared memory, and how tensor cores sum it.
 *
 * A stage is PANELS panels, as in warp_groups.cuh. A panel has a line for each channel and then one for each
 * row. With coded weights it begins instead with each group's codes, and their scales follow the last panel.
 */
#pragma once

#include <type_traits>

#include "backend/cuda/product/coded_weights.cuh"
#include "backend/cuda/runtime/warp_groups.cuh"

/* These warps follow those that multiply, and only copy. */
constexpr int LOADER_WARPS = 4, LOADER_THREADS = LOADER_WARPS * WARP;

/* Each of WARPS takes a share of the channels, and 1 / ROW_WARPS of the rows. */
template <int ROWS_, int CHANNELS_, int DEPTH_, int STAGES_, int WARPS_, int ROW_WARPS_,
          dtype TYPE = DTYPE_BF16>
struct tile_shape {
    static constexpr int ROWS = ROWS_, CHANNELS = CHANNELS_, DEPTH = DEPTH_, STAGES = STAGES_, WARPS = WARPS_;
    static constexpr bool CODED = TYPE != DTYPE_BF16;
    using share = std::conditional_t<TYPE == DTYPE_E2M1, e2m1_share, e4m3_share>; /* if coded */
    static constexpr bool BY_GROUPS = HAS_WARP_GROUPS && ROWS >= 64;
    static constexpr int ROW_WARPS = BY_GROUPS ? 1 : ROW_WARPS_;
    static constexpr int THREADS = WARPS * WARP + LOADER_THREADS, PANELS = DEPTH / LINE_ITEMS;
    static constexpr int GROUPS = CHANNELS / GROUP_ROWS,
                         INPUTS_AT = CODED ? GROUPS * share::CODE_BYTES : CHANNELS * LINE_BYTES;
    static constexpr int PANEL_BYTES = INPUTS_AT + ROWS * LINE_BYTES, SCALES_AT = PANELS * PANEL_BYTES;
    static constexpr int STAGE_BYTES = SCALES_AT + (CODED ? 1024 : 0);
    static constexpr int BYTES = STAGES * STAGE_BYTES, SUM_STRIDE = CHANNELS + 4;
    static_assert(BYTES <= ANY_GPU_SHARED_BYTES);
    /* The blocks that a processor's registers must hold. */
    static constexpr int RESIDENT = ROWS > 64 ? 1 : ROWS < 64 && TYPE == DTYPE_E2M1 ? 3 : 2;
    static_assert(!CODED || SCALES_AT + PANELS * GROUPS * share::SCALE_BYTES <= STAGE_BYTES);
    static_assert(ROWS < 64 || CHANNELS == 16 * WARPS, "a warp group takes 64 channels");
    static_assert(ROWS * SUM_STRIDE * 4 <= BYTES, "the sums reuse the stages");
};

/* One thread's share of a tile's sums. */
template <typename T> struct tile_sums {
    static constexpr int CHANNEL_WARPS = T::WARPS / T::ROW_WARPS, WARP_CHANNELS = T::CHANNELS / CHANNEL_WARPS;
    static constexpr int M = CEIL_DIV(WARP_CHANNELS, 16), N = T::ROWS / T::ROW_WARPS / 8;

    /* A warp of eight channels leaves half of each instruction empty, but then twice as many share the work.
     */
    static constexpr int SIDES = WARP_CHANNELS == GROUP_ROWS ? 1 : 2;
    static_assert(T::CODED || SIDES == 2);

    float sums[M][N][4] = {};
    int lane = threadIdx.x % WARP;
    int first_channel = threadIdx.x / WARP % CHANNEL_WARPS * WARP_CHANNELS;
    int first_row = threadIdx.x / WARP / CHANNEL_WARPS * N * 8;

    /* Coded weights are read a panel ahead, since nothing else would hide the wait. */
    using share = typename T::share;
    share shares[M][SIDES];

    __device__ void read_codes(const char *stage, int index, int m)
    {
        if constexpr (T::CODED)
            unrolled<SIDES>([&](int side) {
                int group = first_channel / GROUP_ROWS + 2 * m + side;
                shares[m][side].read(stage + index * T::PANEL_BYTES + group * share::CODE_BYTES,
                                     stage + T::SCALES_AT + (index * T::GROUPS + group) * share::SCALE_BYTES,
                                     lane);
            });
    }

    /* A panel's steps for 16 channels, as the instruction's first operand. */
    __device__ void load_weights(uint32_t (&a)[PANEL_STEPS][4], const char *stage, int index, int m)
    {
        const char *panel = stage + index * T::PANEL_BYTES;
        int channel = first_channel + m * 16;
        if constexpr (T::CODED) {
            unrolled<SIDES, 2 * PANEL_STEPS>(
                [&](int side, int i) { a[i / 2][i % 2 * 2 + side] = shares[m][side].pair(i); });
            if (index + 1 < T::PANELS)
                read_codes(stage, index + 1, m);
        } else {
            unrolled<PANEL_STEPS>([&](int step) {
                load_tiles(a[step],
                           shared_address(panel) + piece_offset(channel + lane % 16, 2 * step + lane / 16));
            });
        }
    }

    __device__ void add_by_warps(const char *stage, int index)
    {
        const char *panel = stage + index * T::PANEL_BYTES;
        uint32_t a[M][PANEL_STEPS][4] = {}, b[4];
        unrolled<M>([&](int m) { load_weights(a[m], stage, index, m); });
        unrolled<PANEL_STEPS / 2, N>([&](int pair, int n) {
            load_tiles(b, shared_address(panel) + T::INPUTS_AT +
                              piece_offset(first_row + n * 8 + lane % 8, 4 * pair + lane / 8));
            unrolled<M>([&](int m) {
                mma_bf16(sums[m][n], a[m][2 * pair], b[0], b[1]);
                mma_bf16(sums[m][n], a[m][2 * pair + 1], b[2], b[3]);
            });
        });
    }

    __device__ void add_by_groups(const char *stage, int index)
    {
        uint32_t a[PANEL_STEPS][4] = {};
        if constexpr (T::CODED) {
            load_weights(a, stage, index, 0);
            pin(a);
        }
        group_begin();
        uint64_t panel = describe_lines(shared_address(stage)) + (index * T::PANEL_BYTES >> 4);
        unrolled<PANEL_STEPS>([&](int step) {
            uint64_t at = panel + (step * 16 * sizeof(bf16) >> 4), inputs = at + (T::INPUTS_AT >> 4);
            if constexpr (T::CODED)
                group_mma(sums[0], a[step], inputs);
            else
                group_mma(sums[0], at + (first_channel / 64 * 64 * LINE_BYTES >> 4), inputs);
        });
        if (index + 1 < T::PANELS)
            group_finish<1>();
        else
            group_finish();
    }

    __device__ void add(const char *stage)
    {
        unrolled<M>([&](int m) { read_codes(stage, 0, m); });
        if constexpr (T::BY_GROUPS) {
            pin(sums[0]);
            unrolled<T::PANELS>([&](int panel) { add_by_groups(stage, panel); });
            pin(sums[0]);
        } else {
            unrolled<T::PANELS>([&](int panel) { add_by_warps(stage, panel); });
        }
    }

    /* To [ROWS, SUM_STRIDE]. */
    __device__ void store(float *to) const
    {
        to += (first_row + lane % 4 * 2) * T::SUM_STRIDE + first_channel + lane / 4;
        unrolled<M, N>([&](int m, int n) {
            unrolled<2 * SIDES>(
                [&](int i) { to[(n * 8 + i % 2) * T::SUM_STRIDE + m * 16 + i / 2 * 8] = sums[m][n][i]; });
        });
    }
};
