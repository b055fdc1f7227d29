/* Turns flags into a loaded engine: a device, a model, its pages and a runner, sized to fit. */
#pragma once

#include "engine/runner.h"
#include "grammar/token_loader.h"
#include "options/options.h"

typedef struct {
    model_config config;
    digest weights; /* the checkpoint's fingerprint; zeros for random weights */
    step_limits limits;
    bool fp8_kv;
    backend *backend;
    model *model;
    page_store store;
    runner *runner;
    token_loader *tokens; /* NULL on a prefill worker */
} engine;

/* `e` is zeroed. `samples` is false on a prefill worker. Close it after a failure too. */
bool engine_open(engine *e, const options *flags, bool samples, error *err);
void engine_close(engine *e);
