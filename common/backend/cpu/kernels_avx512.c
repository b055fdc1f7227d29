/* Kernels for AVX-512 with BF16 products. */
#ifdef __x86_64__

#define KERNEL_SET kernels_avx512
#define KERNEL_SET_NAME "avx512"
#define LANES 16
#define SUM_REGISTERS 24
#define HAS_PAIR_PRODUCTS

#include <immintrin.h>

#include "backend/cpu/vector.h"

INLINE floats splat(float value)
{
    return _mm512_set1_ps(value);
}

INLINE floats multiply_add(floats a, floats b, floats addend)
{
    return _mm512_fmadd_ps(a, b, addend);
}

INLINE floats add_pair_products(words a, words b, floats addend)
{
    return _mm512_dpbf16_ps(addend, (__m512bh)a, (__m512bh)b);
}

INLINE floats larger(floats a, floats b)
{
    return _mm512_max_ps(a, b);
}

INLINE words extend(halves h)
{
    return (words)_mm512_cvtepu16_epi32((__m256i)h);
}

INLINE words load_bytes(const char *from)
{
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

INLINE halves shorten(words w)
{
    return (halves)_mm512_cvtepi32_epi16((__m512i)w);
}

INLINE float sum_of_lanes(floats v)
{
    return _mm512_reduce_add_ps(v);
}

INLINE float largest_lane(floats v)
{
    return _mm512_reduce_max_ps(v);
}

INLINE octets look_up(const uint8_t table[16], octets indices)
{
    return (octets)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                       (__m512i)indices);
}

/* These two take the low four bits. */
INLINE floats e2m1_values(words codes)
{
    return _mm512_permutexvar_ps((__m512i)codes,
                                 (floats){0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6});
}

INLINE floats u4_values(words codes)
{
    return _mm512_permutexvar_ps((__m512i)codes,
                                 (floats){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
}

/* Of BF16 numbers; neither is NaN. */
INLINE words round_to_pairs(floats low, floats high)
{
    const shorts interleaved = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (words)_mm512_permutexvar_epi16((__m512i)interleaved, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

#include "backend/cpu/kernels_template.h"

#endif
