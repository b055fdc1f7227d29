#include "worker/team.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/macros.h"
#include "base/random.h"
#include "transfer/nccl_library.h"

/* Another host may still be fetching the image or the model. */
enum { LOCAL_PATIENCE_MS = 60000, REMOTE_PATIENCE_MS = 3600000 };

#define LOOPBACK "127.0.0.1"

_Static_assert((int)MAX_RANKS <= (int)RANK_LIMIT, "--tp is within what a group takes");

static int count_ranks(const options *flags)
{
    return flags->tp * flags->dp;
}

static bool check_flags(const options *flags, error *err)
{
    int n_ranks = count_ranks(flags);
    const char *name = flags->dp > 1 ? "--tp times --dp" : "--tp";
    if (n_ranks > MAX_RANKS)
        return FAIL(err, "%s is %d, and a group has at most %d ranks", name, n_ranks, MAX_RANKS);
    if (n_ranks % flags->tp_hosts)
        return FAIL(err, "%s is %d, which is not a multiple of --tp-hosts %d", name, n_ranks,
                    flags->tp_hosts);
    if (flags->tp_rank >= n_ranks)
        return FAIL(err, "--tp-rank %d is not below %s, which is %d", flags->tp_rank, name, n_ranks);
    return flags->tp_leader || (flags->tp_hosts == 1 && !flags->tp_rank) ||
           FAIL(err, "--tp-hosts and --tp-rank need --tp-leader, where rank 0 listens");
}

static bool open_listener(team *t, const options *flags, error *err)
{
    char host[NET_HOST_SIZE] = LOOPBACK;
    int port = 0;
    net_address bound;
    if (flags->tp_leader && !net_split(flags->tp_leader, host, &port, err)) {
        error_prefix(err, "--tp-leader");
        return false;
    }
    bool is_local = flags->tp_hosts == 1 && strcmp(host, LOOPBACK) == 0;
    t->config.listener =
        ranks_listen(is_local ? LOOPBACK : flags->control_host, flags->tp_rank ? 0 : port, &bound, err);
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
    char *added[] = {own_rank, leader, "--probe-port=0", NULL};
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
    int n_local = count_ranks(flags) / flags->tp_hosts, index = flags->tp_rank % n_local, n_sharing = n_local;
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
    flags->owner = flags->tp_rank / flags->tp;
    flags->tp_rank %= flags->tp;
    if (flags->control_port)
        flags->control_port += index / flags->tp;
}

bool team_start(team *t, options *flags, char **argv, error *err)
{
    if (!check_flags(flags, err))
        return false;
    if (count_ranks(flags) == 1)
        return true;
    int n_local = count_ranks(flags) / flags->tp_hosts;
    bool is_first = flags->tp_rank % n_local == 0;
    t->config = (ranks_config){.rank = flags->tp_rank,
                               .n_ranks = count_ranks(flags),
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

static const ranks *_Atomic joined;

void team_drain(void)
{
    if (joined)
        ranks_ask_to_drain(joined);
}

/* The leader needs the others while it drains, and dismisses them afterwards. */
static void pass_signal_on(int number)
{
    (void)number;
    team_drain();
}

bool team_join(team *t, const options *flags, void (*drain)(void), error *err)
{
    if (!t->config.n_ranks)
        return true;
    t->config.drain = flags->tp_rank ? NULL : drain;
    joined = t->all = ranks_open(&t->config, err);
    if (!t->all)
        return false;
    struct sigaction action = {.sa_handler = pass_signal_on, .sa_flags = SA_RESTART};
    if (flags->tp_rank) {
        sigaction(SIGTERM, &action, NULL);
        sigaction(SIGINT, &action, NULL);
    }
    t->group_id = flags->dp > 1 ? random_id() : 0;
    ranks_tell(t->all, RANK_STEPS, &t->group_id, sizeof t->group_id);
    char shape[32];
    snprintf(shape, sizeof shape, "--tp %d --dp %d", flags->tp, flags->dp);
    return ranks_agree(t->all, "flags", shape, err);
}

void team_leave(void)
{
    joined = NULL;
}

void team_close(team *t)
{
    for (size_t i = 0; i < t->children.count; i++) {
        if (!t->all)
            kill(t->children.items[i], SIGKILL);
        waitpid(t->children.items[i], NULL, 0);
    }
    vec_free(&t->children);
}
