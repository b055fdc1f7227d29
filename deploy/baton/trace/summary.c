#include "deploy/baton/trace/summary.h"

#include "base/macros.h"

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double percentile(const sample_vec *sorted, double percent)
{
    double rank = (double)(sorted->count - 1) * percent / 100;
    size_t below = (size_t)rank, above = MIN(below + 1, sorted->count - 1);
    return sorted->items[below] + (sorted->items[above] - sorted->items[below]) * (rank - (double)below);
}

summary summary_of(sample_vec *samples)
{
    if (!samples->count)
        return (summary){0};
    qsort(samples->items, samples->count, sizeof(double), ascending);
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += samples->items[i];
    return (summary){
        .count = samples->count,
        .mean = sum / (double)samples->count,
        .p50 = percentile(samples, 50),
        .p90 = percentile(samples, 90),
        .p99 = percentile(samples, 99),
        .max = samples->items[samples->count - 1],
    };
}
