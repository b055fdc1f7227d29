/* How much host memory this process can still take. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The lesser of what the machine has available and what the control group has left. */
size_t memory_available(void);

/* Lifts the memlock limit as far as the process may. False if this much can still not be locked. */
bool memory_allow_locking(size_t bytes);
