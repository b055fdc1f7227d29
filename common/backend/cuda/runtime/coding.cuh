/* Quantises activations to FP8, as coded_rows.h defines it. */
#pragma once

#include "backend/cuda/runtime/device.cuh"

constexpr int CODING_LANES = E4M3_BLOCK / 8;

/* Two codes in the low half. */
DEVICE uint32_t pack_e4m3(float low, float high)
{
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return e4m3_from_float(low) | e4m3_from_float(high) << 8;
#endif
}

DEVICE float largest_of(uint32_t bf16_pair, float largest)
{
    float2 x = unpack_bf16(bf16_pair);
    return fmaxf(largest, fmaxf(fabsf(x.x), fabsf(x.y)));
}

DEVICE uint32_t code_pair(uint32_t bf16_pair, float scale)
{
    float2 x = unpack_bf16(bf16_pair);
    float inverse = __frcp_rn(scale);
    return pack_e4m3(x.x * inverse, x.y * inverse);
}

/* The codes of eight BF16 values. The half of a warp that holds their block takes part, or if that is
 * known, the WHOLE_WARP. */
template <bool WHOLE_WARP = false> DEVICE uint2 code8(uint4 bits, float &scale)
{
    unsigned half = WHOLE_WARP ? ALL_LANES : 0xffffu << (threadIdx.x & CODING_LANES);
    float largest = largest_of(bits.x, largest_of(bits.y, largest_of(bits.z, largest_of(bits.w, 0))));
#pragma unroll
    for (int distance = CODING_LANES / 2; distance > 0; distance /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(half, largest, distance));
    scale = coded_rows_scale(largest);
    return {code_pair(bits.x, scale) | code_pair(bits.y, scale) << 16,
            code_pair(bits.z, scale) | code_pair(bits.w, scale) << 16};
}

DEVICE float &scale_at(const coded_rows &rows, int64_t row, int column)
{
    return rows.scales[(int64_t)(column / E4M3_BLOCK) * rows.max_rows + row];
}

/* Likewise, into `to`. */
DEVICE void store8_coded(const coded_rows &to, int64_t row, int column, uint4 bits)
{
    float scale;
    *reinterpret_cast<uint2 *>(to.codes + row * to.stride + column) = code8(bits, scale);
    if (column % E4M3_BLOCK == 0)
        scale_at(to, row, column) = scale;
}

DEVICE uint4 pack8(const float (&x)[8])
{
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}
