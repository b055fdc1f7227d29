/* Vector types, and the operations on them that are the same everywhere. The including file defines LANES
 * first, and afterwards the functions that are only declared here. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/macros.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { PANEL_WIDTH = 2 * LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t octets __attribute__((vector_size(4 * LANES)));

INLINE floats splat(float value);
INLINE floats multiply_add(floats a, floats b, floats addend);
INLINE floats larger(floats a, floats b); /* b if either is NaN */
INLINE words extend(halves h);
INLINE words load_bytes(const char *from); /* one for each lane */
INLINE halves shorten(words w);            /* each fits */
INLINE float sum_of_lanes(floats v);
INLINE float largest_lane(floats v);
INLINE octets look_up(const uint8_t table[16], octets indices); /* by the low half; 0 from 128 on */

static __attribute__((noinline, cold)) words load_first_bytes(const void *from, size_t bytes)
{
    words w = {0};
    memcpy(&w, from, bytes);
    return w;
}

static __attribute__((noinline, cold)) void store_first_bytes(void *to, words w, size_t bytes)
{
    memcpy(to, &w, bytes);
}

INLINE words load_words(const void *from)
{
    words w;
    memcpy(&w, from, sizeof w);
    return w;
}

INLINE void store_words(void *to, words w)
{
    memcpy(to, &w, sizeof w);
}

/* In loads and stores, `n` is how many items are left. Lanes past them read as zero, and are not written. */
INLINE floats load(const float *from, int n)
{
    return (floats)(n >= LANES ? load_words(from) : load_first_bytes(from, n * sizeof *from));
}

INLINE void store(float *to, floats v, int n)
{
    if (n >= LANES)
        store_words(to, (words)v);
    else
        store_first_bytes(to, (words)v, n * sizeof *to);
}

INLINE words blend(words mask, words chosen, words otherwise)
{
    return (chosen & mask) | (otherwise & ~mask);
}

/* Within each word, whose other bytes become zero. */
INLINE words move_byte_by_shifts(octets bytes, int from, int to)
{
    if (from == to)
        return (words)bytes & 0xffu << 8 * to;
    return to == 3 ? (words)bytes >> 8 * from << 24 : (words)bytes << 8 * (3 - from) >> 24 << 8 * to;
}

/* As signed numbers. */
INLINE floats to_floats(words w)
{
    return __builtin_convertvector((signed_words)w, floats);
}

/* Lanes from `n` on become minus infinity. */
INLINE floats keep_first(floats v, int n)
{
    static const float indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (n >= LANES)
        return v;
    return (floats)blend((words)(load(indices, LANES) < splat((float)n)), (words)v, (words)splat(-INFINITY));
}

/* The high half of each word is the nearest BF16 number, unless that is NaN. */
INLINE words round_high_halves(floats v)
{
    return (words)v + 0x7fff + (((words)v >> 16) & 1);
}

/* As bf16_from_float, in the low half of each word. */
INLINE words round_to_bf16(floats v)
{
    words bits = (words)v, is_number = (words)((floats)(bits & 0x7fffffff) <= splat(INFINITY));
    return blend(is_number, round_high_halves(v) >> 16, (words){0} + 0x7fc0);
}

INLINE floats load_bf16(const bf16 *from, int n)
{
    halves h;
    if (n >= LANES) {
        memcpy(&h, from, sizeof h);
    } else {
        words first = load_first_bytes(from, n * sizeof *from);
        memcpy(&h, &first, sizeof h);
    }
    return (floats)(extend(h) << 16);
}

INLINE void store_bf16(bf16 *to, floats v, int n)
{
    halves h = shorten(round_to_bf16(v));
    if (n >= LANES) {
        memcpy(to, &h, sizeof h);
    } else {
        words first = {0};
        memcpy(&first, &h, sizeof h);
        store_first_bytes(to, first, n * sizeof *to);
    }
}

/* For x up to 0, to a few units in the last place. Keeps NaN, and gives 0 in place of subnormals. */
INLINE floats exp_nonpositive(floats x)
{
    /* x = n ln 2 + r. Adding `rounder` leaves n + 127, the biased exponent of 2^n, in the low bits. */
    floats rounder = splat(0x1.8p23f + 127);
    floats biased = multiply_add(x, splat(0x1.715476p0f), rounder), n = biased - rounder;
    floats r = multiply_add(n, splat(-0x1.7f7d1cp-20f), multiply_add(n, splat(-0x1.62e4p-1f), x));
    static const float series[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    floats sum = splat(1.0f / 720);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(series); i++)
        sum = multiply_add(sum, r, splat(series[i]));
    floats result = sum * (floats)((words)biased << 23);
    return (floats)((words)result & ~(words)(x < splat(-86)));
}
