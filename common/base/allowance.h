/* The memory and the work that one job may use, whichever libraries it goes through. It belongs to the
 * thread, so that no call needs to pass it on, and a thread without one has no limit. Amounts are worked out
 * from the input and never measured, so a job that fits does so on any machine and under any load.
 *
 * After one refusal everything is refused. Code that is refused may stop in any way, even with a wrong
 * result: the job's owner looks at `state`, and discards what came of it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { ALLOWANCE_OPEN, ALLOWANCE_NO_MEMORY, ALLOWANCE_NO_WORK, ALLOWANCE_WITHDRAWN } allowance_state;

typedef struct {
    size_t bytes, work_ns;        /* that are left; work is in about the nanoseconds of one core */
    const atomic_bool *withdrawn; /* may be NULL; another thread sets it to stop the job */
    allowance_state state;
} allowance;

/* From now on this thread draws on `a`, or with NULL on nothing. */
void allowance_use(allowance *a);

bool allowance_spend(size_t work_ns);

/* For memory that stays in use until the job ends. */
bool allowance_take(size_t n_bytes);

/* For memory that is freed before any more is taken. */
bool allowance_fits(size_t n_bytes);

size_t allowance_bytes_left(void);
