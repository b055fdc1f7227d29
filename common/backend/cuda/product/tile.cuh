/* How a tile of by_warps.cu lies in shared memory, and how `mma` instructions sum it.
 *
 * A stage is panels of weights, panels of inputs, both as in warp_groups.cuh, and then the scales of each. */
#pragma once

#include "backend/cuda/product/job.cuh"

/* These warps follow those that multiply, and only copy. */
constexpr int LOADER_THREADS = 4 * WARP;

/* Each of WARPS takes a share of the channels, and 1 / ROW_WARPS of the rows. */
template <int ROWS_, int CHANNELS_, int DEPTH_, int STAGES_, int WARPS_, int ROW_WARPS_,
          dtype TYPE_ = DTYPE_BF16, dtype INPUT_ = DTYPE_BF16>
struct tile_shape {
    static constexpr int ROWS = ROWS_, CHANNELS = CHANNELS_, DEPTH = DEPTH_, STAGES = STAGES_, WARPS = WARPS_;
    static constexpr dtype TYPE = TYPE_, INPUT = INPUT_;
    static constexpr int ROW_WARPS = ROW_WARPS_, THREADS = WARPS * WARP + LOADER_THREADS;
    static constexpr int PANELS = DEPTH / columns_in_line(TYPE), LINES = CHANNELS / rows_in_line(TYPE);
    static constexpr int INPUT_PANELS = DEPTH / columns_in_line(INPUT);
    static constexpr int UNIT_STRIDE = PANELS * unit_bytes(TYPE, INPUT); /* at most */
    static constexpr int INPUTS_AT = PANELS * LINES * LINE_BYTES;
    static constexpr int UNITS_AT = INPUTS_AT + INPUT_PANELS * ROWS * LINE_BYTES;
    static constexpr int INPUT_SCALES_AT = UNITS_AT + CHANNELS / GROUP_ROWS * UNIT_STRIDE;
    static constexpr int STAGE_BYTES =
        ROUND_UP(INPUT_SCALES_AT + (INPUT == DTYPE_BF16 ? 0 : PANELS * ROWS * 4), LINE_BYTES);
    static constexpr int SUM_STRIDE = CHANNELS + 4; /* The totals reuse the stages. */
    static constexpr int BYTES = MAX(STAGES * STAGE_BYTES, ROWS *SUM_STRIDE * 4);
    static constexpr int RESIDENT = ROWS > 64 ? 1 : 2; /* the blocks that a processor's registers must hold */
    static_assert(BYTES <= ANY_GPU_SHARED_BYTES);
};

#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
#define HAS_FP8_MMA
#endif

/* As mma_bf16, over 32 columns of E4M3. */
DEVICE void mma_e4m3([[maybe_unused]] float (&sum)[4], [[maybe_unused]] const uint32_t (&a)[4],
                     [[maybe_unused]] uint32_t b_low, [[maybe_unused]] uint32_t b_high)
{
#ifdef HAS_FP8_MMA
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
#endif
}

/* Half of a word's codes, exactly. Moving the bits gives 2^-120 of each. */
DEVICE uint32_t e4m3_to_bf16_pair(uint32_t codes, int half)
{
    uint32_t spread = __byte_perm(codes, 0, half ? 0x3424 : 0x1404);
    return fma_bf16((spread & 0x80008000) | (spread >> 4 & 0x07f007f0), 0x7b807b80, BF16_MINUS_ZEROS);
}

/* One thread's share of a tile's totals. */
template <typename T> struct tile_sums {
    static constexpr int CHANNEL_WARPS = T::WARPS / T::ROW_WARPS, WARP_CHANNELS = T::CHANNELS / CHANNEL_WARPS;
    static constexpr int M = WARP_CHANNELS / 16, N = T::ROWS / T::ROW_WARPS / 8;

    float totals[M][N][4] = {};
    int lane = threadIdx.x % WARP;
    int first_channel = threadIdx.x / WARP % CHANNEL_WARPS * WARP_CHANNELS;
    int first_row = threadIdx.x / WARP / CHANNEL_WARPS * N * 8;

    DEVICE const char *units_of(const char *stage, int panel)
    {
        return stage + T::UNITS_AT + panel * unit_bytes(T::TYPE);
    }

    /* A panel's steps for 16 channels, as the instruction's first operand. */
    __device__ void load_weights(uint32_t (&a)[LINE_STEPS][4], const char *stage, int panel,
                                 int channel) const
    {
        const char *lines = stage + panel * T::LINES * LINE_BYTES;
        if constexpr (T::TYPE == DTYPE_E2M1)
            widen_e2m1(a, lines, units_of(stage, panel), T::UNIT_STRIDE, channels_from(channel));
        else
            unrolled<LINE_STEPS>([&](int step) {
                load_tiles(a[step],
                           shared_address(lines) + piece_offset(channel + lane % 16, 2 * step + lane / 16));
            });
    }

    /* Two steps of 8 rows, as its second. */
    __device__ void load_inputs(uint32_t (&b)[4], const char *stage, int panel, int n, int pair) const
    {
        load_tiles(b, shared_address(stage) + T::INPUTS_AT + panel * T::ROWS * LINE_BYTES +
                          piece_offset(first_row + n * 8 + lane % 8, 4 * pair + lane / 8));
    }

    __device__ void add_bf16(const uint32_t (&a)[M][LINE_STEPS][4], const char *stage, int panel)
    {
        uint32_t b[4];
        unrolled<LINE_STEPS / 2, N>([&](int pair, int n) {
            load_inputs(b, stage, panel, n, pair);
            unrolled<M>([&](int m) {
                mma_bf16(totals[m][n], a[m][2 * pair], b[0], b[1]);
                mma_bf16(totals[m][n], a[m][2 * pair + 1], b[2], b[3]);
            });
        });
    }

    __device__ void add_fp8(const uint32_t (&a)[LINE_STEPS][4], const char *stage, int block, float2 scales)
    {
        auto input_scales = reinterpret_cast<const float2 *>(stage + T::INPUT_SCALES_AT);
        unrolled<N>([&](int n) {
            float sums[4] = {};
            uint32_t b[4];
            unrolled<LINE_STEPS / 2>([&](int pair) {
                load_inputs(b, stage, block, n, pair);
                mma_e4m3(sums, a[2 * pair], b[0], b[1]);
                mma_e4m3(sums, a[2 * pair + 1], b[2], b[3]);
            });
            promote(totals[0][n], sums, scales,
                    input_scales[(block * T::ROWS + first_row + n * 8) / 2 + lane % 4]);
        });
    }

    /* A lane has four adjacent codes of every 16, so it takes those columns of the inputs too. */
    __device__ void add_widened(const uint32_t (&codes)[LINE_STEPS][4], const char *stage, int block,
                                float2 scales)
    {
        uint32_t a[2 * LINE_STEPS][4];
        unrolled<2 * LINE_STEPS, 4>([&](int step, int i) {
            a[step][i] = e4m3_to_bf16_pair(codes[step / 2][step % 2 * 2 + i % 2], i / 2);
        });
        unrolled<N>([&](int n) {
            float sums[4] = {};
            unrolled<2 * LINE_STEPS>([&](int step) {
                uint2 b = *reinterpret_cast<const uint2 *>(
                    stage + T::INPUTS_AT + (2 * block + step / LINE_STEPS) * T::ROWS * LINE_BYTES +
                    piece_offset(first_row + n * 8 + lane / 4, step % LINE_STEPS * 2 + lane % 4 / 2) +
                    lane % 2 * 8);
                mma_bf16(sums, a[step], b.x, b.y);
            });
            promote(totals[0][n], sums, scales, {1, 1});
        });
    }

    __device__ void add(const product &p, const char *stage)
    {
        unrolled<T::PANELS>([&](int panel) {
            if constexpr (T::TYPE == DTYPE_BF16) {
                uint32_t a[M][LINE_STEPS][4];
                unrolled<M>([&](int m) { load_weights(a[m], stage, panel, first_channel + m * 16); });
                add_bf16(a, stage, panel);
            } else if constexpr (dequantizes(T::TYPE, T::INPUT)) {
                uint32_t a[1][LINE_STEPS][4];
                packed_half<T::TYPE> packed;
                int unit = p.layout.bytes_of_unit;
                packed_places<T::TYPE> places(p.runs, T::PANELS * unit, channels_from(first_channel));
                unrolled<2>([&](int half) {
                    packed.read(places, shared_address(stage) + panel * T::LINES * LINE_BYTES,
                                shared_address(stage) + T::UNITS_AT + panel * unit, half);
                    packed.dequantize(p.runs, half, a[0]);
                    add_bf16(a, stage, 2 * panel + half);
                });
            } else {
                static_assert(M == 1);
                uint32_t codes[LINE_STEPS][4];
                load_weights(codes, stage, panel, first_channel);
                float2 scales =
                    read_block_scales<T::TYPE>(units_of(stage, panel), T::UNIT_STRIDE, first_channel);
                if constexpr (T::INPUT == DTYPE_BF16)
                    add_widened(codes, stage, panel, scales);
                else
                    add_fp8(codes, stage, panel, scales);
            }
        });
    }

    /* To [ROWS, SUM_STRIDE]. */
    __device__ void store(float *to, const lane_finish (&finishes)[M]) const
    {
        unrolled<M, N>([&](int m, int n) {
            store_totals(to + (first_row + n * 8) * T::SUM_STRIDE + first_channel + m * 16, T::SUM_STRIDE,
                         totals[m][n], finishes[m]);
        });
    }
};
