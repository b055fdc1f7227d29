/* Seeded pseudo-random numbers (SplitMix64), usable in CUDA kernels too, and unpredictable ones for ids. */
#pragma once

#include <stdint.h>

#include "base/portable.h"

#define RANDOM_STRIDE 0x9e3779b97f4a7c15ull

/* A bijection in which every input bit affects every output bit. */
PORTABLE uint64_t random_mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

/* Item `index` of the stream that `seed` names. */
PORTABLE uint64_t random_at(uint64_t seed, uint64_t index)
{
    return random_mix(seed + (index + 1) * RANDOM_STRIDE);
}

PORTABLE uint64_t random_next(uint64_t *state)
{
    return random_mix(*state += RANDOM_STRIDE);
}

/* Strictly between 0 and 1. */
PORTABLE float random_unit(uint64_t bits)
{
    return ((float)(uint32_t)(bits >> 41) + 0.5f) * (1.0f / 8388608.0f);
}

PORTABLE uint32_t random_below(uint64_t *state, uint32_t bound)
{
    return (uint32_t)(((random_next(state) >> 32) * bound) >> 32);
}

/* From the kernel's generator; never 0. */
uint64_t random_id(void);
