/* The mean and percentiles of a set of measurements. */
#pragma once

#include "base/vec.h"

typedef VEC(double) sample_vec;

/* All zero without samples. */
typedef struct {
    size_t count;
    double mean, p50, p90, p99, max;
} summary;

/* Sorts the samples. Percentiles interpolate between neighbours, as NumPy's do. */
summary summary_of(sample_vec *samples);
