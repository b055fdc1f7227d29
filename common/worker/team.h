/* The processes of a group: --dp owners of --tp ranks each, numbered owner by owner. The first on each host
 * starts the others there. */
#pragma once

#include <sys/types.h>

#include "group/ranks.h"
#include "options/options.h"

typedef struct {
    ranks *all;        /* NULL with one process */
    uint64_t group_id; /* 0 with one owner */
    VEC(pid_t) children;
    ranks_config config;
    char device[24], leader[NET_TEXT_SIZE];
} team;

/* Before the process has other threads. Narrows `flags` to this rank's place, device, threads and memory, so
 * they then point into `t`, which is zeroed. `argv` is this program's own. Close it after a failure too. */
bool team_start(team *t, options *flags, char **argv, error *err);

/* Waits for the other ranks. From then on a stop signal to any of them calls `drain` in the leader of every
 * owner, on any thread. A leader catches its own signals, and passes them on with team_drain. */
bool team_join(team *t, const options *flags, void (*drain)(void), error *err);
void team_drain(void);

/* Before ranks_close, and after it. */
void team_leave(void);
void team_close(team *t);
