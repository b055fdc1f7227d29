/* A run's results, as JSON and as a table of the same figures. */
#pragma once

#include <jansson.h>

#include "deploy/baton/bench/tally.h"

/* Sorts the tally's samples. What is unknown is null. The caller owns the result. */
json_t *report_create(tally *t, const char *model, int seed);

void report_format_table(const json_t *report, buf *out);
