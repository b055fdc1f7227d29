/* Records work that the host must take part in, as graphs with the host's parts between them (piecewise CUDA
 * graphs). Without such parts it is one graph. */
#pragma once

#include "backend/backend.h"

/* Both pointers must last as long as a chain that has it. */
typedef struct host_work {
    void (*run)(const struct host_work *work);
    const void *block, *context;
    int n_rows;
} host_work;

/* As graph_begin and graph_end, on a backend that has those. */
void graph_chain_begin(backend *b);
graph_chain *graph_chain_end(backend *b, error *err);

/* Runs it now or, during a recording, at this point of every launch. What it queues is never recorded. */
void graph_chain_call(backend *b, host_work work);

void graph_chain_launch(backend *b, const graph_chain *chain);

/* Accepts NULL. */
void graph_chain_free(backend *b, graph_chain *chain);
