/* One process of a local cluster, and its output, which is relayed to standard error in whole lines. */
#pragma once

#include <sys/types.h>

#include "base/buf.h"
#include "options/options.h"

typedef struct {
    const char *name;
    argument_vec argv;  /* the program's path first and NULL last; owned */
    bool shares_stdout; /* else that is relayed too */
    pid_t pid;          /* 0 while it is not running */
    int output_fd;      /* -1 while it is not running */
    buf output;         /* not yet relayed */
    int64_t output_ms;  /* when the last of that came */

    /* The supervisor's */
    bool has_joined;    /* the router has listed it, in any of its lives */
    bool has_served;    /* and in this one */
    int64_t missed_ms;  /* since when the router has not had it, or has had it stuck; else 0 */
    int64_t stopped_ms; /* since when a signal has had it stopped; else 0 */
    bool was_frozen;    /* and has been killed for it */
    int64_t started_ms, restart_ms;
    int backoff_ms;
} child;

/* In a process group of its own, so that Ctrl-C reaches only the parent; it is killed if the parent dies. */
bool child_start(child *c, error *err);
void child_signal(const child *c, int number);
void child_free(child *c);

/* Takes what the process has written so far, without waiting. */
void child_read(child *c);

/* Writes out whole lines, and drops those that standard error refuses. With `hold_complaint`, keeps back a
 * last line that may explain an exit. */
void child_relay(child *c, bool hold_complaint);

/* After the process was reaped: reads the rest of its output, and ends the last line. */
void child_close(child *c);
