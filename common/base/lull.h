/* The lulls between a thread's bursts of work, for another thread whose calls would hold those up. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    LULL_CALL_US = 1000,   /* about what the other thread takes at a time */
    LULL_QUIET_US = 30000, /* After so long, one more call is a small delay at worst. */
    LULL_PATIENCE_US = 50000,
};

typedef struct {
    bool is_busy;
    int64_t start_us, last_length_us; /* of the latest lull, and of the one before it */
} lull_rhythm;

/* Whether a call that starts now is likely to end before the next burst. */
bool lull_has_room(const lull_rhythm *r, int64_t now_us);

/* All zeros at first. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t began;
    lull_rhythm rhythm;
} lulls;

void lulls_begin(lulls *l);
void lulls_end(lulls *l);

/* Returns when a lull has room or has just begun, or when patience runs out. */
void lulls_await(lulls *l);
