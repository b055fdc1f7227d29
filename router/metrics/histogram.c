#include "router/metrics/histogram.h"

#include "base/macros.h"

#define MS INT64_C(1000)
#define S INT64_C(1000000)

static const int64_t FIRST_TOKEN_US[] = {
    1 * MS, 5 * MS,    10 * MS, 20 * MS,   40 * MS, 60 * MS, 80 * MS, 100 * MS, 250 * MS, 500 * MS, 750 * MS,
    1 * S,  2500 * MS, 5 * S,   7500 * MS, 10 * S,  20 * S,  40 * S,  80 * S,   160 * S,  640 * S,  2560 * S};

static const int64_t TOKEN_GAP_US[] = {10 * MS,   25 * MS,  50 * MS,  75 * MS,  100 * MS, 150 * MS,  200 * MS,
                                       300 * MS,  400 * MS, 500 * MS, 750 * MS, 1 * S,    2500 * MS, 5 * S,
                                       7500 * MS, 10 * S,   20 * S,   40 * S,   80 * S};

static const int64_t REQUEST_TIME_US[] = {
    300 * MS, 500 * MS, 800 * MS, 1 * S,  1500 * MS, 2 * S,   2500 * MS, 5 * S,   10 * S,   15 * S,  20 * S,
    30 * S,   40 * S,   50 * S,   60 * S, 120 * S,   240 * S, 480 * S,   960 * S, 1920 * S, 7680 * S};

static const int64_t STAGE_US[] = {250,     500,      1 * MS,   2500,     5 * MS,  10 * MS,   25 * MS,
                                   50 * MS, 100 * MS, 250 * MS, 500 * MS, 1 * S,   2500 * MS, 5 * S,
                                   10 * S,  25 * S,   50 * S,   100 * S,  250 * S, 1000 * S};

static const int64_t TOKENS[HISTOGRAM_MAX_BOUNDS] = {
    1,     2,     5,     10,     20,     50,     100,     200,     500,     1000,     2000,     5000,
    10000, 20000, 50000, 100000, 200000, 500000, 1000000, 2000000, 5000000, 10000000, 20000000, 50000000};

const histogram_scale FIRST_TOKEN_SCALE = {FIRST_TOKEN_US, COUNT_OF(FIRST_TOKEN_US), S};
const histogram_scale TOKEN_GAP_SCALE = {TOKEN_GAP_US, COUNT_OF(TOKEN_GAP_US), S};
const histogram_scale REQUEST_TIME_SCALE = {REQUEST_TIME_US, COUNT_OF(REQUEST_TIME_US), S};
const histogram_scale STAGE_SCALE = {STAGE_US, COUNT_OF(STAGE_US), S};

histogram_scale histogram_token_scale(int64_t max_context)
{
    size_t n_bounds = 0;
    while (n_bounds < COUNT_OF(TOKENS) && TOKENS[n_bounds] <= max_context)
        n_bounds++;
    return (histogram_scale){TOKENS, n_bounds, 1};
}
