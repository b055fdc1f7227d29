/* Kernels without intrinsics, for any little-endian processor. The compiler maps them to what it has. */
#define KERNEL_SET kernels_plain
#define KERNEL_SET_NAME "plain"
#define LANES 4
#define SUM_REGISTERS 12

#include "backend/cpu/vector.h"

INLINE floats splat(float value)
{
    return (floats){value, value, value, value};
}

INLINE floats multiply_add(floats a, floats b, floats addend)
{
    return a * b + addend;
}

INLINE floats larger(floats a, floats b)
{
    return (floats)blend((words)(a > b), (words)a, (words)b);
}

INLINE words extend(halves h)
{
    return __builtin_convertvector(h, words);
}

INLINE words load_bytes(const char *from)
{
    const uint8_t *bytes = (const uint8_t *)from;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE halves shorten(words w)
{
    return __builtin_convertvector(w, halves);
}

INLINE float sum_of_lanes(floats v)
{
    return (v[0] + v[2]) + (v[1] + v[3]);
}

INLINE float largest_lane(floats v)
{
    return MAX(MAX(v[0], v[2]), MAX(v[1], v[3]));
}

INLINE octets look_up(const uint8_t table[16], octets indices)
{
    octets found = {0};
    for (size_t i = 0; i < sizeof found; i++)
        found[i] = table[indices[i] & 15];
    return found & (octets)(indices < 128);
}

INLINE octets e2m1_levels(octets codes)
{
    octets sizes = codes & 7, is_negative = (octets)(codes > 7);
    octets doubled = sizes + ((sizes - 4) & (octets)(sizes > 4)) + ((octets)(sizes == 7) & 2);
    return 12 + (doubled ^ is_negative) - is_negative;
}

INLINE words move_byte(octets bytes, int from, int to)
{
    return move_byte_by_shifts(bytes, from, to);
}

#include "backend/cpu/kernels_template.h"
