/* A thread in each process of a group that watches the others, so that no wait for a dead or frozen one
 * lasts. Rank 0 watches all the others, and they watch it. Private to this folder. */
#pragma once

#include <pthread.h>

#include "group/mesh.h"

typedef struct {
    const mesh *mesh;
    bool is_quiet;
    void (*drain)(void); /* as in ranks_config */
    pthread_t watcher;
    int stop_fd;
} lifeline;

/* The first three fields are filled in. */
bool lifeline_start(lifeline *l, error *err);
void lifeline_stop(lifeline *l);

/* As ranks_fail and ranks_ask_to_drain. */
__attribute__((noreturn)) void lifeline_fail(const lifeline *l, const error *cause);
void lifeline_ask_to_drain(const lifeline *l);
