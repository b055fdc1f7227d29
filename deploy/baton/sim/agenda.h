/* The simulator's clock, and what is to happen. Things due at one time happen in the order they were added.
 */
#pragma once

#include <stdbool.h>

#include "base/vec.h"

typedef struct {
    double time_ms;
    uint64_t order;
    void (*happen)(void *context);
    void *context;
} appointment;

/* A zeroed one is empty, at time 0. */
typedef struct {
    double now_ms;
    uint64_t n_added;
    VEC(appointment) heap;
} agenda;

/* A time in the past means now. */
void agenda_add(agenda *a, double time_ms, void (*happen)(void *context), void *context);

/* Moves the clock to the next appointment and keeps it. False if there is none. */
bool agenda_advance(agenda *a);

void agenda_free(agenda *a);
