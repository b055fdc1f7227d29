#include "worker/team.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/macros.h"
#include "transfer/nccl_library.h"

/* Another host may still be fetching the image or the model. */
enum { LOCAL_PATIENCE_MS = 60000, REMOTE_PATIENCE_MS = 3600000 };

_Static_assert((int)MAX_RANKS <= (int)RANK_LIMIT, "--tp is within what a group takes");

static bool check_flags(const options *flags, error *err)
{
    if (flags->tp % flags->tp_hosts)
        return FAIL(err, "--tp %d is not a multiple of --tp-hosts %d", flags->tp, flags->tp_hosts);
    if (flags->tp_rank >= flags->tp)
        return FAIL(err, "--tp-rank %d is not below --tp %d", flags->tp_rank, flags->tp);
    return flags->tp_leader || (flags->tp_hosts == 1 && !flags->tp_rank) ||
           FAIL(err, "--tp-hosts and --tp-rank need --tp-leader, where rank 0 listens");
}

static bool open_listener(team *t, const options *flags, error *err)
{
    char host[NET_HOST_SIZE];
    int port = 0;
    net_address bound;
    if (flags->tp_leader && !net_split(flags->tp_leader, host, &port, err)) {
        error_prefix(err, "--tp-leader");
        return false;
    }
    t->config.listener = ranks_listen(flags->tp_leader ? flags->control_host : "127.0.0.1",
                                      flags->tp_rank ? 0 : port, &bound, err);
    if (t->config.listener < 0)
        return false;
    t->config.leader = flags->tp_leader ? flags->tp_leader : net_format(&bound, t->leader);
    return true;
}

/* The same command, with flags that override its own. */
static bool start_rank(team *t, char **argv, int rank, error *err)
{
    char *path = realpath("/proc/self/exe", NULL);
    char *own_rank = xformat("--tp-rank=%d", rank), *leader = xformat("--tp-leader=%s", t->config.leader);
    char *added[] = {own_rank, leader, "--probe-port=0", t->leader[0] ? "--control-host=127.0.0.1" : NULL,
                     NULL};
    argument_vec arguments = {0};
    while (*argv)
        vec_push(&arguments, *argv++);
    vec_append(&arguments, added, COUNT_OF(added));
    pid_t parent = getpid(), pid = path ? fork() : -1;
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
            execv(path, arguments.items);
        _exit(1);
    }
    if (pid > 0)
        vec_push(&t->children, pid);
    else
        error_set(err, "cannot start rank %d: %s", rank, strerror(errno));
    vec_free(&arguments);
    free(leader);
    free(own_rank);
    free(path);
    return pid > 0;
}

static void set_nccl_defaults(const options *flags)
{
    nccl_set_defaults(&(transfer_config){.host = flags->control_host, .shares_gpu = flags->shares_gpu});
}

/* A host's ranks take its GPUs in turn from the named one, and share them if there are too few. */
static void narrow(team *t, options *flags, int n_gpus)
{
    int n_local = flags->tp / flags->tp_hosts, index = flags->tp_rank % n_local, n_sharing = n_local;
    int first = MAX(0, backend_gpu_index(flags->device));
    if (n_gpus > 0 && first < n_gpus) {
        snprintf(t->device, sizeof t->device, "cuda:%d", (first + index) % n_gpus);
        flags->device = t->device;
        flags->shares_gpu |= n_local > n_gpus;
        n_sharing = CEIL_DIV(n_local - index % n_gpus, n_gpus);
        set_nccl_defaults(flags);
    }
    flags->memory_share /= n_sharing;
    flags->threads = MAX(1, (flags->threads ? flags->threads : cores_available()) / n_local);
}

bool team_start(team *t, options *flags, char **argv, error *err)
{
    if (!check_flags(flags, err))
        return false;
    if (flags->tp == 1)
        return true;
    int n_local = flags->tp / flags->tp_hosts;
    bool is_first = flags->tp_rank % n_local == 0;
    t->config = (ranks_config){.rank = flags->tp_rank,
                               .n_ranks = flags->tp,
                               .key = flags->cluster_key,
                               .patience_ms = flags->tp_hosts > 1 ? REMOTE_PATIENCE_MS : LOCAL_PATIENCE_MS,
                               .is_quiet = !is_first};
    if (!open_listener(t, flags, err))
        return false;
    /* Children inherit what NCCL is told of their machine. Only ranks that share a GPU must each have their
     * own. */
    int n_gpus = strcmp(flags->device, "cpu") == 0 ? 0 : backend_count_gpus();
    if (n_local <= n_gpus)
        set_nccl_defaults(flags);
    for (int i = 1; i < n_local && is_first; i++)
        if (!start_rank(t, argv, flags->tp_rank + i, err))
            return false;
    narrow(t, flags, n_gpus);
    return true;
}

static const ranks *joined;

/* The leader needs the others while it drains, and dismisses them afterwards. */
static void pass_signal_on(int number)
{
    (void)number;
    ranks_ask_to_drain(joined);
}

bool team_join(team *t, void (*drain)(void), error *err)
{
    if (!t->config.n_ranks)
        return true;
    t->config.drain = drain;
    joined = t->ranks = ranks_open(&t->config, err);
    struct sigaction action = {.sa_handler = pass_signal_on, .sa_flags = SA_RESTART};
    if (t->ranks && t->config.rank) {
        sigaction(SIGTERM, &action, NULL);
        sigaction(SIGINT, &action, NULL);
    }
    return t->ranks != NULL;
}

void team_close(team *t)
{
    for (size_t i = 0; i < t->children.count; i++) {
        if (!t->ranks)
            kill(t->children.items[i], SIGKILL);
        waitpid(t->children.items[i], NULL, 0);
    }
    vec_free(&t->children);
}
