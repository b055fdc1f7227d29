/* Turns flags into a loaded engine: a device, a model, its pages and a runner, sized to fit. */
#pragma once

#include "checkpoint/fingerprint.h"
#include "engine/runner.h"
#include "grammar/token_loader.h"
#include "group/courier.h"
#include "hub/hub.h"
#include "options/options.h"

typedef struct {
    model_config config;
    weights_name weights;
    hub_commit commit;
    step_limits limits;
    const char *drafter;        /* its name, or NULL */
    weights_name draft_weights; /* of --draft-model, or empty */
    bool fp8_kv;
    backend *backend;
    model *model;
    tower *tower;
    page_store store; /* this rank's */
    row_split split;
    state_split state;
    layer_split layers;
    ranks *all;            /* every process of the group, or NULL */
    ranks *ranks, *owners; /* this owner's, and those in this rank's place in each owner; or NULL */
    collectives *among_ranks, *among_owners; /* likewise */
    bool loops_back;    /* for benchmarks: it is one owner of --dp, and plays the others too */
    exchange *exchange; /* with several owners */
    courier *courier;
    runner *runner;
    token_loader *tokens; /* NULL on a prefill worker */
} engine;

/* `e` is zeroed but for `loops_back` or `all`, which it takes. `samples` is false on a prefill worker. Close
 * it after a failure too, unless it has ranks: those cannot part in order then. */
bool engine_open(engine *e, const options *flags, bool samples, error *err);
void engine_close(engine *e);
