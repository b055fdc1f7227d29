/* The 8-bit float with four exponent bits and three of fraction. It has no infinity, and 0x7f is NaN. */
#pragma once

#include "base/dtype.h"

typedef uint8_t e4m3;

enum { E4M3_SIGN = 0x80, E4M3_NAN = 0x7f, E4M3_LARGEST = 0x7e /* 448 */ };

PORTABLE float e4m3_to_float(e4m3 code)
{
    uint32_t sign = (uint32_t)(code & E4M3_SIGN) << 24, rest = code & E4M3_NAN;
    if (rest == E4M3_NAN)
        return float_from_bits(sign | 0x7fc00000);
    return float_from_bits(sign |
                           (rest < 8 ? float_to_bits((float)rest * 0x1p-9f) : (rest << 20) + (120 << 23)));
}

/* Rounds to nearest, ties to even. Whatever is too large, infinity included, becomes the largest. */
PORTABLE e4m3 e4m3_from_float(float value)
{
    uint32_t bits = float_to_bits(value) & 0x7fffffff, sign = (float_to_bits(value) >> 24) & E4M3_SIGN;
    float size = float_from_bits(bits);
    /* Subnormals are 2^-9 apart, and so are floats from 2^14 on: the sum does the rounding. */
    uint32_t code = size < 0x1p-6f ? float_to_bits(size + 0x1p14f) - float_to_bits(0x1p14f)
                                   : ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
    if (code > E4M3_LARGEST)
        code = bits > 0x7f800000 ? E4M3_NAN : E4M3_LARGEST;
    return (e4m3)(sign | code);
}
