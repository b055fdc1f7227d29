/* Finds what a mistyped word was meant to be. */
#pragma once

#include <stddef.h>

/* Set `typed` and `length`, and leave the rest zero. */
typedef struct {
    const char *typed;
    size_t length;
    const char *best; /* NULL until a candidate is close enough */
    size_t best_distance;
} suggestion;

void suggestion_consider(suggestion *s, const char *candidate);
