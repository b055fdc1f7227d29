/* Counts of integer samples under fixed bounds. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { HISTOGRAM_MAX_BOUNDS = 24 };

typedef struct {
    const int64_t *bounds; /* ascending and inclusive; static */
    size_t n_bounds;
    int64_t per_unit; /* of the exported unit: 1000000 for microseconds shown as seconds */
} histogram_scale;

typedef struct {
    histogram_scale scale;
    uint64_t counts[HISTOGRAM_MAX_BOUNDS + 1]; /* each bucket's own; the last in use has no bound */
    int64_t sum;
} histogram;

/* vLLM's buckets, so that its dashboards' quantiles and its users' `le` selectors hold. */
extern const histogram_scale FIRST_TOKEN_SCALE, TOKEN_GAP_SCALE, REQUEST_TIME_SCALE;
histogram_scale histogram_token_scale(int64_t max_context);

extern const histogram_scale STAGE_SCALE;

static inline void histogram_add(histogram *h, int64_t sample)
{
    size_t bucket = 0;
    while (bucket < h->scale.n_bounds && sample > h->scale.bounds[bucket])
        bucket++;
    h->counts[bucket]++;
    h->sum += sample;
}
