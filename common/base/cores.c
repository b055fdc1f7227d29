#include "base/cores.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"

int cores_available(void)
{
    cpu_set_t allowed;
    long n_cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                       : sysconf(_SC_NPROCESSORS_ONLN);
    buf limit = {0};
    error ignored;
    /* "QUOTA PERIOD", or "max PERIOD". */
    if (file_read_text("/sys/fs/cgroup/cpu.max", 64, &limit, &ignored)) {
        char *rest;
        long quota_us = strtol(buf_text(&limit), &rest, 10), period_us = strtol(rest, NULL, 10);
        if (quota_us > 0 && period_us > 0)
            n_cores = MIN(n_cores, CEIL_DIV(quota_us, period_us));
    }
    buf_free(&limit);
    return (int)MAX(n_cores, 1);
}
