/* Delays in fixed space, for percentiles: a log-linear histogram, as in HdrHistogram. A zeroed one is empty.
 */
#pragma once

#include <stdint.h>

#include "base/buf.h"

enum { DELAY_STEPS = 16, DELAY_BUCKETS = 30 * DELAY_STEPS }; /* steps in each doubling, up to two hours */

typedef struct {
    int64_t count, worst_us;
    uint32_t buckets[DELAY_BUCKETS];
} delay_tally;

void delay_tally_add(delay_tally *t, int64_t us);
void delay_tally_merge(delay_tally *into, const delay_tally *from);

/* By nearest rank, and at most one part in DELAY_STEPS too high. 0 without samples. */
int64_t delay_tally_percentile(const delay_tally *t, int percent);

/* Appends a JSON object. */
void delay_tally_write(const delay_tally *t, buf *out);
