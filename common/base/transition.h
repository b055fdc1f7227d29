/* State machines whose every change of state is checked against a table. */
#pragma once

#include <stdint.h>

/* A machine is an array of these, indexed by its states. */
typedef struct {
    const char *name;
    uint32_t successors; /* TO(a) | TO(b) */
} state_rule;

#define TO(state) (UINT32_C(1) << (state))

/* Returns `to`. If that may not follow `from`, it aborts as CHECK does, and names both. */
int transition(const state_rule *machine, int from, int to);
