#include "tests/unit/unit.h"

#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "router/metrics/delays.h"

static int compare(const void *a, const void *b)
{
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static void merged_percentiles_are_within_a_step_of_the_sorted_samples(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 100; round++) {
        int64_t samples[300];
        size_t n = 1 + random_below(&seed, COUNT_OF(samples));
        delay_tally halves[2] = {0};
        for (size_t i = 0; i < n; i++) {
            samples[i] = (int64_t)(random_next(&seed) >> (32 + random_below(&seed, 32)));
            delay_tally_add(&halves[i % 2], samples[i]);
        }
        delay_tally_merge(&halves[0], &halves[1]);
        qsort(samples, n, sizeof *samples, compare);
        for (int percent = 1; percent <= 100; percent++) {
            int64_t exact = samples[CEIL_DIV(n * percent, 100) - 1];
            assert_in_range(delay_tally_percentile(&halves[0], percent), exact, exact + exact / DELAY_STEPS);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(merged_percentiles_are_within_a_step_of_the_sorted_samples)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
