/* How a tile of a product lies in shared memory, and how tensor cores sum it.
 *
 * A stage is PANELS panels. A panel holds 64 columns, as one line for each channel and then one for each
 * row. The 16-byte pieces of a line are permuted by the line's number, which keeps reads off each other's
 * banks and is also the layout that Hopper's warp-group instruction expects.
 *
 * With coded weights, a panel begins with each group's codes and then one line for their scales. */
#pragma once

#include "backend/cuda/coded_weights.cuh"

constexpr int LINE_ITEMS = 64, LINE_BYTES = 128;

DEVICE uint32_t piece_offset(int line, int piece)
{
    return line * LINE_BYTES + (piece ^ line % 8) * 16;
}

template <int ROWS_, int CHANNELS_, int DEPTH_, int STAGES_, int WARPS_, int ROW_WARPS_, bool CODED_ = false>
struct tile_shape {
    static constexpr int ROWS = ROWS_, CHANNELS = CHANNELS_, DEPTH = DEPTH_, STAGES = STAGES_, WARPS = WARPS_;
    static constexpr int ROW_WARPS = ROW_WARPS_; /* how many warps share the rows of a channel */
    static constexpr bool CODED = CODED_;
    static constexpr int THREADS = WARPS * WARP, PANELS = DEPTH / LINE_ITEMS, SUM_STRIDE = CHANNELS + 4;
    static constexpr int SCALES_AT = CHANNELS * PANEL_COLUMNS,
                         INPUTS_AT = CODED ? SCALES_AT + LINE_BYTES : CHANNELS * LINE_BYTES;
    static constexpr int PANEL_BYTES = INPUTS_AT + ROWS * LINE_BYTES, STAGE_BYTES = PANELS * PANEL_BYTES;
    static_assert(STAGES * STAGE_BYTES <= 99 * 1024, "the limit of compute capability 8.6");
    static_assert(ROWS * SUM_STRIDE * 4 <= STAGES * STAGE_BYTES, "the sums reuse the stages");
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARP_GROUPS = true;
#else
constexpr bool HAS_WARP_GROUPS = false;
#endif

/* Lines of 128 permuted bytes, in groups of eight that lie 1,024 bytes apart. */
DEVICE uint64_t describe_lines(uint32_t address)
{
    return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(s, i) "+f"(s[i][0]), "+f"(s[i][1]), "+f"(s[i][2]), "+f"(s[i][3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 1), SUMS_4(s, i + 2), SUMS_4(s, i + 3)
#define SUMS_64(s) SUMS_16(s, 0), SUMS_16(s, 4), SUMS_16(s, 8), SUMS_16(s, 12)

/* Starts sums[64, 128] += a[64, 16] · b[128, 16]ᵀ on four warps. Each gets 16 rows, laid out as by mma_bf16.
 */
template <int N> DEVICE void warp_group_mma(float (&sums)[N][4], uint32_t a, uint32_t b)
{
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
                 "}, %64, %65, 1, 1, 1, 0, 0;"
                 : SUMS_64(sums)
                 : "l"(describe_lines(a)), "l"(describe_lines(b))
                 : "memory");
}

/* One thread's share of a tile's sums. */
template <typename T> struct tile_sums {
    static constexpr bool BY_GROUPS =
        HAS_WARP_GROUPS && !T::CODED && T::ROWS == 128 && T::CHANNELS == 16 * T::WARPS;
    static constexpr int ROW_WARPS = BY_GROUPS ? 1 : T::ROW_WARPS, CHANNEL_WARPS = T::WARPS / ROW_WARPS;
    static constexpr int M = T::CHANNELS / CHANNEL_WARPS / 16, N = T::ROWS / ROW_WARPS / 8;

    float sums[M][N][4] = {};
    int lane = threadIdx.x % WARP;
    int first_channel = threadIdx.x / WARP % CHANNEL_WARPS * M * 16;
    int first_row = threadIdx.x / WARP / CHANNEL_WARPS * N * 8;

    /* Adds a stage of which this thread's copies have arrived. Calls `refill` once the whole block is done
     * with the stage before. */
    template <typename Refill> __device__ void add(const char *memory, Refill refill)
    {
        uint32_t stage = shared_address(memory);
        if constexpr (BY_GROUPS) {
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            __syncthreads();
            asm volatile("wgmma.fence.sync.aligned;" : SUMS_64(sums[0])::"memory");
#pragma unroll
            for (int column = 0; column < T::DEPTH; column += 16) {
                uint32_t at = stage + column / LINE_ITEMS * T::PANEL_BYTES + column % LINE_ITEMS * 2;
                warp_group_mma(sums[0], at + first_channel / 64 * 64 * LINE_BYTES, at + T::INPUTS_AT);
            }
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            refill();
            asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_64(sums[0])::"memory");
        } else {
            __syncthreads();
            refill();
#pragma unroll
            for (int column = 0; column < T::DEPTH; column += 32)
                add_32_columns(memory + column / LINE_ITEMS * T::PANEL_BYTES, column % LINE_ITEMS / 8);
        }
    }

    /* Two steps of 16 channels, as the instruction's first operand. */
    __device__ void load_weights(uint32_t (&a)[2][4], const char *panel, int channel, int piece) const
    {
        if constexpr (T::CODED) {
            unrolled<2>([&](int side) {
                int group = channel / GROUP_ROWS + side;
                uint4 words = reinterpret_cast<const uint4 *>(panel)[group * WARP + lane];
                weight_decoder decode(reinterpret_cast<const uint32_t *>(panel + T::SCALES_AT)[group]);
                unrolled<2>([&](int half) {
                    a[half][side] = decode.first(word_of(words, piece / 2 + half));
                    a[half][2 + side] = decode.second(word_of(words, piece / 2 + half));
                });
            });
        } else {
            unrolled<2>([&](int half) {
                load_tiles(a[half], shared_address(panel) +
                                        piece_offset(channel + lane % 16, piece + 2 * half + lane / 16));
            });
        }
    }

    __device__ void add_32_columns(const char *panel, int piece)
    {
        uint32_t a[M][2][4], b[4];
        unrolled<M>([&](int m) { load_weights(a[m], panel, first_channel + m * 16, piece); });
#pragma unroll
        for (int n = 0; n < N; n++) {
            load_tiles(b, shared_address(panel) + T::INPUTS_AT +
                              piece_offset(first_row + n * 8 + lane % 8, piece + lane / 8));
#pragma unroll
            for (int m = 0; m < M; m++) {
                mma_bf16(sums[m][n], a[m][0], b[0], b[1]);
                mma_bf16(sums[m][n], a[m][1], b[2], b[3]);
            }
        }
    }

    /* To [ROWS, SUM_STRIDE]. */
    __device__ void store(float *to) const
    {
        to += (first_row + lane % 4 * 2) * T::SUM_STRIDE + first_channel + lane / 4;
#pragma unroll
        for (int m = 0; m < M; m++)
#pragma unroll
            for (int n = 0; n < N; n++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    to[(n * 8 + i % 2) * T::SUM_STRIDE + m * 16 + i / 2 * 8] = sums[m][n][i];
    }
};
