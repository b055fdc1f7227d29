/* How coded weights lie on a GPU, and how they reach FP8 tensor cores.
 *
 * Codes come first, as lines of 128 bytes that each cover a block of 128 columns: [row, block] in E4M3, and
 * [pair of rows, block] in four bits. Then come the scales, one unit for each [group of 8 rows, block], and
 * last an F32 scale for each row, if there is any.
 *
 * An E4M3 unit is one F32 scale. E2M1 that meets FP8 activations is widened to E4M3 in registers, scales and
 * all: its units hold a "lift" for each [row, 32 columns], the power of two by which those codes are raised.
 * dequantize.cuh has the other four-bit weights. */
#pragma once

#include "backend/cuda/runtime/warp_groups.cuh"

constexpr int GROUP_ROWS = 8, LINE_STEPS = 4; /* a tensor-core step takes 32 bytes of a line */

/* 6 * 2^(lift - LIFT_BIAS) and 0.5 * 2^-LIFT_BIAS are normal in E4M3. */
constexpr int MAX_LIFT = 11, LIFT_BIAS = 5;

__host__ __device__ constexpr int rows_in_line(dtype type)
{
    return type == DTYPE_E2M1 || type == DTYPE_U4 ? 2 : 1;
}

__host__ __device__ constexpr int columns_in_line(dtype type)
{
    return type == DTYPE_BF16 ? LINE_ITEMS : E4M3_BLOCK;
}

__host__ __device__ constexpr bool dequantizes(dtype type, dtype input)
{
    return rows_in_line(type) == 2 && input == DTYPE_BF16;
}

/* The most, for weights that are dequantised. */
__host__ __device__ constexpr int unit_bytes(dtype type, dtype input = DTYPE_E4M3)
{
    return type == DTYPE_BF16   ? 0
           : type == DTYPE_E4M3 ? (int)sizeof(float)
                                : GROUP_ROWS * (dequantizes(type, input) ? 16 : LINE_STEPS);
}

static inline __host__ __device__ bool has_bare_scales(const weight_format &format)
{
    return format.block_cols % 64 != 0 && !format.has_zeros;
}

/* A row's part of a unit of four-bit weights. */
static inline __host__ __device__ int unit_row_bytes(const weight_format &format)
{
    if (format.element == DTYPE_E2M1)
        return E4M3_BLOCK / format.block_cols;
    return format.block_cols % 128 == 0 ? 4 : format.block_cols % 64 == 0 || has_bare_scales(format) ? 8 : 16;
}

struct coded_matrix {
    int n_blocks, bytes_of_unit;
    char *units;
    float *row_scales; /* or NULL */
    size_t bytes;

    coded_matrix() = default;

    __host__ __device__ explicit coded_matrix(const matrix &m) : n_blocks(CEIL_DIV(m.n_in, E4M3_BLOCK))
    {
        dtype type = m.format.element;
        bytes_of_unit = rows_in_line(type) == 2 ? GROUP_ROWS * unit_row_bytes(m.format) : unit_bytes(type);
        size_t n_rows = (size_t)m.count * m.n_out,
               units_at = n_rows / rows_in_line(type) * n_blocks * LINE_BYTES;
        size_t row_scales_at = ROUND_UP(units_at + n_rows / GROUP_ROWS * n_blocks * bytes_of_unit, 16);
        bool has_row_scales = type == DTYPE_E2M1 || m.format.has_row_scales;
        units = (char *)m.data + units_at;
        row_scales = has_row_scales ? reinterpret_cast<float *>((char *)m.data + row_scales_at) : nullptr;
        bytes = row_scales_at + (has_row_scales ? n_rows * sizeof(float) : 0);
    }
};

/* Hides how a value was made, so that the compiler keeps it and does not make it again in a loop. */
DEVICE uint32_t kept(uint32_t value)
{
    asm("" : "+r"(value));
    return value;
}

/* The two channels of a tile that a lane gives to tensor cores. */
struct lane_channels {
    int first, apart;

    __device__ unsigned operator[](int side) const
    {
        return first + side * apart;
    }
};

/* In the instruction's own order, among the warp's 16 from `first` on. */
DEVICE lane_channels channels_from(int first)
{
    return {first + (int)(threadIdx.x % WARP / 4), GROUP_ROWS};
}

/* Where in its line a row of four-bit codes has the two words that a lane takes of half a block. Whichever
 * rows a warp reads together, they then lie in different banks. */
DEVICE int nibbles_piece(unsigned row, unsigned lane, int half)
{
    return row % 2 * 4 + (lane % 4 / 2 * 3 ^ half);
}

DEVICE uint32_t nibbles_offset(unsigned channel, int half)
{
    return piece_offset(channel / 2, nibbles_piece(channel, threadIdx.x, half)) +
           threadIdx.x % 2 * sizeof(uint2);
}

DEVICE uint2 read_nibbles(const char *panel, unsigned channel, int half)
{
    return *reinterpret_cast<const uint2 *>(panel + nibbles_offset(channel, half));
}

/* A lane's eight E2M1 codes for one step: four from column 4 * (lane % 4) on, and four 16 columns later.
 * Their sizes are selectors for `prmt`, and their signs lie where one mask puts them in place. */
template <typename Code> DEVICE uint32_t pack_e2m1(Code code)
{
    uint32_t word = 0;
    unrolled<4>([&](int i) {
        uint32_t first = code(i), second = code(16 + i);
        word |= (first & 7) << 4 * i | (second & 7) << (16 + 4 * i) | (first & 8) << (8 * i + 4) |
                (second & 8) << 8 * i;
    });
    return word;
}

DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t selectors)
{
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

/* Of a channel's block. `units` are those of the tile's first group for this block, and the next group's are
 * `unit_stride` bytes on. */
DEVICE uint32_t read_lifts(const char *units, int unit_stride, unsigned channel)
{
    return reinterpret_cast<const uint32_t *>(units +
                                              channel / GROUP_ROWS * unit_stride)[channel % GROUP_ROWS];
}

/* A word of pack_e2m1 in E4M3: its first four codes, and the later four. */
DEVICE uint2 widen_word(uint32_t word, uint32_t lifts, int step)
{
    uint32_t sizes = word & 0x77777777, lift = look_up_bytes(lifts, 0, 0x4440 + step);
    uint32_t low = 0x14100800 + lift * 0x08080800, high = 0x24201c18 + lift * 0x08080808;
    return {look_up_bytes(low, high, sizes) | (word & 0x80808080),
            look_up_bytes(low, high, sizes >> 16) | (word << 4 & 0x80808080)};
}

/* A block of a warp's channels, as it gives them to tensor cores. */
DEVICE void widen_e2m1(uint32_t (&a)[LINE_STEPS][4], const char *panel, const char *units, int unit_stride,
                       lane_channels channels)
{
    unrolled<2>([&](int side) {
        unsigned channel = channels[side];
        uint2 first = read_nibbles(panel, channel, 0), second = read_nibbles(panel, channel, 1);
        uint32_t words[] = {first.x, first.y, second.x, second.y},
                 lifts = read_lifts(units, unit_stride, channel);
        unrolled<LINE_STEPS>([&](int step) {
            uint2 wide = widen_word(words[step], lifts, step);
            a[step][side] = wide.x, a[step][2 + side] = wide.y;
        });
    });
}

/* One thread makes a channel's block a line of E4M3 in the panel `to`. */
DEVICE void widen_e2m1_line(char *to, const char *panel, uint32_t lifts, unsigned channel)
{
    uint32_t from = shared_address(panel) + piece_offset(channel / 2, nibbles_piece(channel, 0, 0));
    uint32_t line = shared_address(to) + piece_offset(channel, 0);
    auto piece = [](uint32_t first, int index) {
        return static_cast<uint4 *>(__cvta_shared_to_generic(first ^ index * 16));
    };
    unrolled<2>([&](int half) {
        /* Of lanes 0 and 1, and of lanes 2 and 3. */
        uint4 words[] = {*piece(from, nibbles_piece(0, 0, half)), *piece(from, nibbles_piece(0, 2, half))};
        unrolled<2>([&](int odd) {
            int step = 2 * half + odd;
            uint2 wide[4];
            unrolled<2>([&](int i) {
                wide[2 * i] = widen_word(odd ? words[i].y : words[i].x, lifts, step);
                wide[2 * i + 1] = widen_word(odd ? words[i].w : words[i].z, lifts, step);
            });
            *piece(line, 2 * step) = {wide[0].x, wide[1].x, wide[2].x, wide[3].x};
            *piece(line, 2 * step + 1) = {wide[0].y, wide[1].y, wide[2].y, wide[3].y};
        });
    });
}

/* The block's scales of a lane's two channels, among the 16 from `first` on. */
template <dtype TYPE> DEVICE float2 read_block_scales(const char *units, int unit_stride, int first)
{
    if constexpr (TYPE == DTYPE_E2M1)
        return {1, 1};
    const char *own = units + first / GROUP_ROWS * unit_stride;
    return {*reinterpret_cast<const float *>(own), *reinterpret_cast<const float *>(own + unit_stride)};
}

/* Promotion: adds a block's sums, times their scales, to F32 totals. `across` are the scales of the lane's
 * two rows of the instruction's result, and `along` those of its two columns. */
DEVICE void promote(float (&totals)[4], const float (&sums)[4], float2 across, float2 along)
{
    totals[0] = fmaf(sums[0], across.x * along.x, totals[0]);
    totals[1] = fmaf(sums[1], across.x * along.y, totals[1]);
    totals[2] = fmaf(sums[2], across.y * along.x, totals[2]);
    totals[3] = fmaf(sums[3], across.y * along.y, totals[3]);
}
