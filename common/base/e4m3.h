/* Rounding to E4M3. */
#pragma once

#include "base/dtype.h"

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
