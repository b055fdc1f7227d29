/* When each conversation is due to begin. It is given the time, in microseconds since the run began. */
#pragma once

#include "deploy/baton/trace/trace.h"

#define ARRIVAL_NEVER INT64_MAX

typedef enum { PACE_CONCURRENCY, PACE_RATE, PACE_TRACE } pace;

/* Fill in the settings, and leave the rest zero. */
typedef struct {
    pace pace;
    int n_total;
    int max_open;       /* conversations at once; those that wait for a place are late */
    double rate_per_s;  /* PACE_RATE */
    uint64_t seed;      /* PACE_RATE */
    const trace *trace; /* PACE_TRACE */
    double time_scale;  /* PACE_TRACE: multiplies its times */

    int n_begun, n_ended;
    double poisson_us;
    VEC(int64_t) ended_us; /* PACE_CONCURRENCY: a ring, by `n_ended` */
} arrivals;

/* When the next conversation is or was due; ARRIVAL_NEVER if there is none, or no place for it. */
int64_t arrivals_next_us(const arrivals *a);

/* Begins that conversation, and returns its number. */
int arrivals_begin(arrivals *a);
void arrivals_end(arrivals *a, int64_t now_us);
void arrivals_free(arrivals *a);
