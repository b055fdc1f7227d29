/* How much host memory this process can still take. */
#pragma once

#include <stddef.h>

/* The lesser of what the machine has available and what the control group has left. */
size_t memory_available(void);
