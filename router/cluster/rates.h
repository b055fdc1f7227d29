/* Turns the rates that workers report into those that placement uses. */
#pragma once

#include "router/cluster/worker.h"

/* Sets each worker's `rates`. Workers of one kind share their mean, so that noise makes no favourites and a
 * new one starts informed. One that has lately proved much slower or faster gets its own. */
void rates_refresh(const worker_vec *workers, int64_t now_ms);
