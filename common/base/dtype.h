/* Number formats of checkpoints and activations, usable in CUDA kernels too. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/portable.h"

typedef enum { DTYPE_BF16, DTYPE_F16, DTYPE_F32 } dtype;

typedef uint16_t bf16;

PORTABLE size_t dtype_size(dtype type)
{
    return type == DTYPE_F32 ? 4 : 2;
}

PORTABLE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

PORTABLE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float bf16_to_float(bf16 value)
{
    return float_from_bits((uint32_t)value << 16);
}

/* Rounds to nearest, ties to even. */
PORTABLE bf16 bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return 0x7fc0;
    return (bf16)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

PORTABLE float f16_to_float(uint16_t value)
{
    uint32_t sign = (uint32_t)(value & 0x8000) << 16, rest = (uint32_t)(value & 0x7fff) << 13;
    if (rest >= 0x0f800000)
        return float_from_bits(sign | 0x7f800000 | rest);
    /* The product rebiases the exponent, and normalises subnormals on the way. */
    return float_from_bits(sign | float_to_bits(float_from_bits(rest) * 0x1p112f));
}

/* Item `index` of an array that need not be aligned. */
PORTABLE float dtype_read(const void *data, dtype type, size_t index)
{
    const char *item = (const char *)data + index * dtype_size(type);
    if (type == DTYPE_F32) {
        float value;
        memcpy(&value, item, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, item, sizeof half);
    return type == DTYPE_F16 ? f16_to_float(half) : bf16_to_float(half);
}
