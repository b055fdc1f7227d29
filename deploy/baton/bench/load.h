/* Runs a workload against a server on the calling thread, and shows progress on standard error. */
#pragma once

#include "deploy/baton/bench/arrivals.h"
#include "deploy/baton/bench/tally.h"
#include "deploy/baton/bench/workload.h"
#include "deploy/baton/client/api.h"

typedef struct {
    const api_client *api; /* its address, key and `cancelled`, which must be set */
    const workload *workload;
    arrivals *arrivals;
    int think_ms; /* between a reply and the next turn */
    int timeout_ms;
} load_plan;

/* Returns when every conversation has ended or the run is cancelled. Failed requests are results. */
bool load_run(const load_plan *plan, tally *results, error *err);
