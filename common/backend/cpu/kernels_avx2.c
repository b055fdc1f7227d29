/* Kernels for AVX2 with FMA. */
#ifdef __x86_64__

#define KERNEL_SET kernels_avx2
#define KERNEL_SET_NAME "avx2"
#define LANES 8
#define SUM_REGISTERS 12

#include <immintrin.h>

#include "backend/cpu/vector.h"

INLINE floats splat(float value)
{
    return _mm256_set1_ps(value);
}

INLINE floats multiply_add(floats a, floats b, floats addend)
{
    return _mm256_fmadd_ps(a, b, addend);
}

INLINE floats larger(floats a, floats b)
{
    return _mm256_max_ps(a, b);
}

INLINE words extend(halves h)
{
    return (words)_mm256_cvtepu16_epi32((__m128i)h);
}

INLINE words load_bytes(const char *from)
{
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

INLINE halves shorten(words w)
{
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)w),
                                    _mm256_extracti128_si256((__m256i)w, 1));
}

INLINE float sum_of_lanes(floats v)
{
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1),
           two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float largest_lane(floats v)
{
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(two[0], two[1]);
}

INLINE octets look_up(const uint8_t table[16], octets indices)
{
    return (octets)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                       (__m256i)indices);
}

INLINE octets e2m1_levels(octets codes)
{
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(levels, codes);
}

/* A word's outer bytes take one shift or mask, which more ports can run than a shuffle. */
INLINE words move_byte(octets bytes, int from, int to)
{
    if (from == 0 || from == 3)
        return move_byte_by_shifts(bytes, from, to);
    words picks = (((words){0, 4, 8, 12, 0, 4, 8, 12} + from) << 8 * to) | ~(0xffu << 8 * to);
    return (words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)picks);
}

#include "backend/cpu/kernels_template.h"

#endif
