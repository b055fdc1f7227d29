/* Whether a worker is loaded, draining or stuck. The engine thread tells it, and any thread may ask. It is
 * given the time. A zeroed one is still loading. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum { VITALS_LOADING, VITALS_UNACCEPTED, VITALS_READY, VITALS_DRAINING, VITALS_STUCK } vitals_state;

typedef struct {
    atomic_bool loaded;
    atomic_bool unaccepted;      /* by the routers that it reaches; the link thread sets it */
    atomic_bool draining;        /* a signal handler may set it */
    _Atomic int64_t deadline_ms; /* of the work in hand; 0 at rest */

    /* The engine thread's. */
    int64_t began_ms, limit_ms;
    int64_t n_steps; /* that the work in hand is worth */
    bool limit_is_fixed;
} vitals;

/* Loading is over. Without a positive `timeout_s`, the limit suits the device and grows with the steps seen.
 */
void vitals_start(vitals *v, int timeout_s, bool is_gpu);

/* The engine begins a turn, which also ends the one before; or it has nothing to do. */
void vitals_work(vitals *v, int64_t now_ms);
void vitals_rest(vitals *v, int64_t now_ms);

/* The turn in hand has the work of this many further steps, and gets their time. */
void vitals_extend(vitals *v, int64_t n_steps);

vitals_state vitals_get(const vitals *v, int64_t now_ms);
