/* Computes steps. Verifying, sampling and drafting all stay on the device, so a step waits for it only
 * once, at the end. Token masks are worked out while the main layers run. Engine thread only. */
#pragma once

#include "engine/step.h"
#include "model/model.h"

typedef struct runner runner;

typedef struct {
    uint64_t n_steps, n_graph_steps;
} runner_totals;

/* The rows that a model needs room for, to run steps within these limits. */
void runner_size_model(const step_limits *limits, model_spec *spec);

/* The model has its pages already. With `graphs`, on a backend that has them, every shape of decode step
 * is recorded now. */
runner *runner_open(backend *b, model *m, const model_config *config, const step_limits *limits, bool graphs,
                    error *err);
void runner_close(runner *r);

/* Returns when the results are in the step; they last until the next run. A failure is the device's, and
 * is final. */
bool runner_run(runner *r, step *s, error *err);

runner_totals runner_get_totals(const runner *r);
