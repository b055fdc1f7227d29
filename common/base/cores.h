/* How many threads this process can keep running at once. */
#pragma once

/* The lesser of the cores it may run on and its control group's quota; at least 1. */
int cores_available(void);
