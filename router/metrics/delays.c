#include "router/metrics/delays.h"

#include <inttypes.h>

#include "base/macros.h"

static int bucket_of(int64_t us)
{
    int shift = 0;
    while (us >> shift >= 2 * DELAY_STEPS)
        shift++;
    return MIN(shift * DELAY_STEPS + (int)(us >> shift), DELAY_BUCKETS - 1);
}

static int64_t largest_in(int bucket)
{
    int shift = MAX(bucket / DELAY_STEPS - 1, 0);
    return ((int64_t)(bucket - shift * DELAY_STEPS + 1) << shift) - 1;
}

void delay_tally_add(delay_tally *t, int64_t us)
{
    t->count++;
    t->worst_us = MAX(t->worst_us, us);
    t->buckets[bucket_of(MAX(us, 0))]++;
}

void delay_tally_merge(delay_tally *into, const delay_tally *from)
{
    into->count += from->count;
    into->worst_us = MAX(into->worst_us, from->worst_us);
    for (int i = 0; i < DELAY_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
}

int64_t delay_tally_percentile(const delay_tally *t, int percent)
{
    int64_t left = CEIL_DIV(t->count * percent, 100);
    for (int i = 0; i < DELAY_BUCKETS - 1; i++)
        if ((left -= t->buckets[i]) <= 0)
            return MIN(largest_in(i), t->worst_us);
    return t->worst_us;
}

void delay_tally_write(const delay_tally *t, buf *out)
{
    static const int PERCENTS[] = {50, 95, 99};
    buf_format(out, "{\"count\":%" PRId64, t->count);
    for (size_t i = 0; i < COUNT_OF(PERCENTS); i++)
        buf_format(out, ",\"p%d_us\":%" PRId64, PERCENTS[i], delay_tally_percentile(t, PERCENTS[i]));
    buf_append_byte(out, '}');
}
