/* A worker's processes under --tp. The first rank on each host starts the others there. */
#pragma once

#include <sys/types.h>

#include "group/ranks.h"
#include "options/options.h"

typedef struct {
    ranks *ranks; /* NULL with one rank */
    VEC(pid_t) children;
    ranks_config config;
    char device[24], leader[NET_TEXT_SIZE];
} team;

/* Before the process has other threads. Narrows `flags` to this rank's device, threads and memory, so they
 * then point into `t`, which is zeroed. `argv` is this program's own. Close it after a failure too. */
bool team_start(team *t, options *flags, char **argv, error *err);

/* Waits for the other ranks. From then on their stop signals call `drain` in the leader, on any thread. */
bool team_join(team *t, void (*drain)(void), error *err);

/* After ranks_close. */
void team_close(team *t);
