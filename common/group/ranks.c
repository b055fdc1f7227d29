#include "group/ranks.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "group/mesh.h"
#include "transfer/nccl_library.h"

enum { LAST_WORDS_MS = 1000, PARTING_MS = 6000, BEAT_MS = 1000, FROZEN_BEATS = 10 };

/* On the lifeline. Anything else starts the cause of a failure. */
enum { SAYS_DRAIN, SAYS_ALIVE };

struct ranks {
    mesh mesh;
    pthread_t watcher;
    int stop_fd;
    bool is_quiet;
    void (*drain)(void);
    int silence_ms; /* that a rank may keep up; a step may take any time */

    pthread_mutex_t lock;
    pthread_cond_t turn_ended;
    uint64_t n_tickets, n_turns;

    backend *backend;
    nccl_library nccl;
    nccl_comm *comms[N_RANK_CHANNELS]; /* NULL on a CPU */
    backend_stream *streams[N_RANK_CHANNELS];
};

int ranks_own(const ranks *r)
{
    return r ? r->mesh.rank : 0;
}

int ranks_count(const ranks *r)
{
    return r ? r->mesh.n_ranks : 1;
}

void ranks_fail(const ranks *r, const error *cause)
{
    int leader = r->mesh.fds[0][LIFELINE];
    if (leader < 0 || send(leader, cause->message, strlen(cause->message), MSG_NOSIGNAL) < 0)
        log_error("%s", cause->message);
    _exit(1);
}

static void tell_leader(const ranks *r, char word)
{
    send(r->mesh.fds[0][LIFELINE], &word, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void ranks_ask_to_drain(const ranks *r)
{
    int saved = errno;
    tell_leader(r, SAYS_DRAIN);
    errno = saved;
}

static void hear(const ranks *r, int rank)
{
    error said = {0};
    int fd = r->mesh.fds[rank][LIFELINE];
    bool has_spoken = recv(fd, said.message, 1, MSG_DONTWAIT) > 0;
    if (has_spoken && said.message[0] == SAYS_DRAIN)
        r->drain();
    if (has_spoken && (said.message[0] == SAYS_DRAIN || said.message[0] == SAYS_ALIVE))
        return;
    recv(fd, said.message + 1, sizeof said.message - 2, MSG_DONTWAIT);
    if (!r->is_quiet)
        log_error("rank %d%s%s", rank, has_spoken ? ": " : " has gone, so this worker ends", said.message);
    _exit(1);
}

/* Beats are counted instead of seconds, so that a pause of the whole machine is nobody's silence. */
static void beat(const ranks *r, int *n_silent_beats)
{
    if (ranks_own(r)) {
        tell_leader(r, SAYS_ALIVE);
        return;
    }
    for (int rank = 1; rank < ranks_count(r); rank++) {
        if (++n_silent_beats[rank] > FROZEN_BEATS) {
            log_error("rank %d is frozen, so this worker ends", rank);
            _exit(1);
        }
    }
}

/* The leader watches all the others, and they watch it. */
static void *watch(void *argument)
{
    const ranks *r = argument;
    int n_watched = ranks_own(r) ? 1 : ranks_count(r);
    struct pollfd fds[RANK_LIMIT + 1] = {0};
    for (int i = 0; i < n_watched; i++)
        fds[i] = (struct pollfd){.fd = r->mesh.fds[i][LIFELINE], .events = POLLIN};
    fds[n_watched] = (struct pollfd){.fd = r->stop_fd, .events = POLLIN};
    int n_silent_beats[RANK_LIMIT] = {0};
    for (int64_t beat_ms = 0;;) {
        int64_t now_ms = clock_ms();
        if (now_ms >= beat_ms) {
            beat(r, n_silent_beats);
            beat_ms = now_ms + BEAT_MS;
        }
        if (poll(fds, n_watched + 1, (int)(beat_ms - now_ms)) <= 0)
            continue;
        if (fds[n_watched].revents)
            return NULL;
        for (int rank = 0; rank < n_watched; rank++) {
            if (!fds[rank].revents)
                continue;
            n_silent_beats[rank] = 0;
            hear(r, rank);
        }
    }
}

static void meet(ranks *r)
{
    char present[RANK_LIMIT] = {0};
    ranks_pool(r, RANK_STEPS, present, 1);
}

ranks *ranks_open(const ranks_config *config, error *err)
{
    CHECK(config->n_ranks <= RANK_LIMIT);
    ranks *r = xmalloc(sizeof *r);
    *r = (ranks){.is_quiet = config->is_quiet,
                 .drain = config->drain,
                 .silence_ms = MESH_NO_LIMIT,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .turn_ended = PTHREAD_COND_INITIALIZER};
    r->stop_fd = eventfd(0, EFD_CLOEXEC);
    CHECK(r->stop_fd >= 0);
    if (mesh_open(&r->mesh, config, err) &&
        (!pthread_create(&r->watcher, NULL, watch, r) || FAIL(err, "cannot start a thread"))) {
        meet(r); /* From here on, every rank can tell the leader why it fails. */
        return r;
    }
    mesh_close(&r->mesh);
    close(r->stop_fd);
    free(r);
    return NULL;
}

/* The watcher usually knows better why it failed, so it goes first. */
__attribute__((noreturn)) static void fail_shortly(const ranks *r, const error *cause)
{
    poll(NULL, 0, LAST_WORDS_MS);
    ranks_fail(r, cause);
}

static void exchange_host(const ranks *r, rank_channel channel, const rank_bytes *sends,
                          const rank_bytes *receives)
{
    error err;
    if (!mesh_exchange(&r->mesh, channel, sends, receives, r->silence_ms, &err))
        fail_shortly(r, &err);
}

static bool check_nccl(const ranks *r, int result, error *err)
{
    return result == NCCL_SUCCESS ||
           FAIL(err, "NCCL between ranks: %s: %s", r->nccl.error_string(result), r->nccl.last_error(NULL));
}

void ranks_exchange(ranks *r, rank_channel channel, const rank_bytes *sends, const rank_bytes *receives)
{
    nccl_comm *comm = r->comms[channel];
    if (!comm) {
        exchange_host(r, channel, sends, receives);
        return;
    }
    int result = r->nccl.group_start();
    for (int rank = 0; rank < ranks_count(r); rank++) {
        if (rank != ranks_own(r) && sends[rank].bytes && !result)
            result = r->nccl.send(sends[rank].data, sends[rank].bytes, NCCL_UINT8, rank, comm,
                                  r->streams[channel]);
        if (rank != ranks_own(r) && receives[rank].bytes && !result)
            result = r->nccl.receive(receives[rank].data, receives[rank].bytes, NCCL_UINT8, rank, comm,
                                     r->streams[channel]);
    }
    error err;
    if (!check_nccl(r, result, &err) || !check_nccl(r, r->nccl.group_end(), &err))
        fail_shortly(r, &err);
}

backend_stream *ranks_stream(const ranks *r, rank_channel channel)
{
    return r->streams[channel];
}

void ranks_take_turn(ranks *r)
{
    if (!r || !r->backend->is_gpu)
        return;
    pthread_mutex_lock(&r->lock);
    for (uint64_t ticket = r->n_tickets++; ticket != r->n_turns;)
        pthread_cond_wait(&r->turn_ended, &r->lock);
    pthread_mutex_unlock(&r->lock);
}

void ranks_end_turn(ranks *r)
{
    if (!r || !r->backend->is_gpu)
        return;
    pthread_mutex_lock(&r->lock);
    r->n_turns++;
    pthread_cond_broadcast(&r->turn_ended);
    pthread_mutex_unlock(&r->lock);
}

typedef struct {
    rank_bytes sends[RANK_LIMIT], receives[RANK_LIMIT];
} traffic;

static traffic from_leader(const ranks *r, rank_bytes what)
{
    traffic t = {.receives = {what}};
    for (int rank = 1; rank < ranks_count(r) && ranks_own(r) == 0; rank++)
        t.sends[rank] = what;
    return t;
}

static traffic among_all(const ranks *r, char *all, size_t bytes)
{
    traffic t;
    for (int rank = 0; rank < ranks_count(r); rank++) {
        t.sends[rank] = (rank_bytes){all + ranks_own(r) * bytes, bytes};
        t.receives[rank] = (rank_bytes){all + rank * bytes, bytes};
    }
    return t;
}

void ranks_broadcast(ranks *r, rank_channel channel, void *device, size_t bytes)
{
    if (!r)
        return;
    traffic t = from_leader(r, (rank_bytes){device, bytes});
    ranks_exchange(r, channel, t.sends, t.receives);
}

void ranks_tell(ranks *r, rank_channel channel, void *host, size_t bytes)
{
    if (!r)
        return;
    traffic t = from_leader(r, (rank_bytes){host, bytes});
    exchange_host(r, channel, t.sends, t.receives);
}

void ranks_pool(ranks *r, rank_channel channel, void *all, size_t bytes)
{
    if (!r)
        return;
    traffic t = among_all(r, all, bytes);
    exchange_host(r, channel, t.sends, t.receives);
}

bool ranks_agree(ranks *r, const char *name, const char *value, error *err)
{
    char leaders[320] = {0};
    int length = sizeof leaders - 1;
    strncpy(leaders, value, length);
    ranks_tell(r, RANK_STEPS, leaders, length);
    return strncmp(value, leaders, length) == 0 ||
           FAIL(err, "%s: it has %s; but rank 0 has %s", name, value, leaders);
}

void ranks_report(ranks *r, rank_channel channel)
{
    if (!r)
        return;
    traffic reversed = from_leader(r, (rank_bytes){&(char){0}, 1});
    exchange_host(r, channel, reversed.receives, reversed.sends);
}

/* NCCL connects two ranks when they first exchange something, which must not wait for a graph's recording or
 * for another thread's kernels. */
static bool connect_channel(ranks *r, rank_channel channel, void *scratch, error *err)
{
    nccl_id id = {{0}};
    nccl_config config = {sizeof config,           NCCL_CONFIG_MAGIC,     NCCL_CONFIG_VERSION,  .blocking = 1,
                          .cluster_size = INT_MIN, .min_blocks = INT_MIN, .max_blocks = INT_MIN};
    if (ranks_own(r) == 0 && !check_nccl(r, r->nccl.get_unique_id(&id), err))
        return false;
    ranks_tell(r, RANK_STEPS, &id, sizeof id);
    if (!check_nccl(r, r->nccl.init_rank(&r->comms[channel], ranks_count(r), id, ranks_own(r), &config), err))
        return false;
    traffic t = among_all(r, scratch, sizeof(uint64_t));
    ranks_exchange(r, channel, t.sends, t.receives);
    return r->backend->stream_wait(r->backend, r->streams[channel], err);
}

bool ranks_attach(ranks *r, backend *b, error *err)
{
    r->backend = b;
    if (!b->is_gpu)
        return true;
    void *scratch = b->alloc(b, RANK_LIMIT * sizeof(uint64_t));
    r->streams[RANK_STEPS] = b->queue;
    bool ok = (scratch || FAIL(err, "too little memory on %s", b->name)) &&
              nccl_library_load(&r->nccl, "--tp on GPUs", err) &&
              (r->streams[RANK_PAGES] = b->stream_open(b, err)) &&
              connect_channel(r, RANK_STEPS, scratch, err) && connect_channel(r, RANK_PAGES, scratch, err);
    b->release(b, scratch);
    return ok;
}

void ranks_close(ranks *r)
{
    if (!r)
        return;
    /* Nobody leaves until nobody watches. */
    eventfd_write(r->stop_fd, 1);
    pthread_join(r->watcher, NULL);
    r->silence_ms = PARTING_MS;
    meet(r);
    for (int channel = 0; channel < N_RANK_CHANNELS; channel++)
        if (r->comms[channel])
            r->nccl.abort(r->comms[channel]);
    if (r->streams[RANK_PAGES])
        r->backend->stream_close(r->backend, r->streams[RANK_PAGES]);
    mesh_close(&r->mesh);
    close(r->stop_fd);
    free(r);
}
