/* The decode workers that are still loading their model, for which requests may wait. It is given the time. A
 * zeroed one knows of none. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/vec.h"

enum {
    STARTERS_MAX_FAILURES = 3, /* in a row; after that, nothing waits for a worker until one has joined */
    STARTERS_PATIENCE_MS = 3600000,
};

typedef struct {
    uint64_t id;
    int64_t began_ms, heard_ms;
} starter;

typedef struct {
    VEC(starter) all;
    int n_failures; /* since a decode worker last joined */
} starters;

void starters_free(starters *s);

void starters_hear(starters *s, uint64_t id, int64_t now_ms);

/* Of any decode worker, whether it was heard loading or not. */
void starters_joined(starters *s, uint64_t id);

/* One that has fallen silent without joining has failed. */
void starters_tick(starters *s, int64_t now_ms);

bool starters_give_hope(const starters *s, int64_t now_ms);
