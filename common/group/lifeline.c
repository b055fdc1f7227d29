#include "group/lifeline.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

enum { BEAT_MS = 1000, FROZEN_BEATS = 10 };

/* Anything else starts the cause of a failure. */
enum { SAYS_DRAIN, SAYS_ALIVE };

/* They are the first ranks, without this one. */
static int count_watched(const lifeline *l)
{
    return l->mesh->rank ? 1 : l->mesh->n_ranks;
}

static void tell_watched(const lifeline *l, char word)
{
    for (int rank = 0; rank < count_watched(l); rank++)
        if (rank != l->mesh->rank)
            send(l->mesh->fds[rank][LIFELINE], &word, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void lifeline_fail(const lifeline *l, const error *cause)
{
    int leader = l->mesh->fds[0][LIFELINE];
    if (leader < 0 || send(leader, cause->message, strlen(cause->message), MSG_NOSIGNAL) < 0)
        log_error("%s", cause->message);
    _exit(1);
}

void lifeline_ask_to_drain(const lifeline *l)
{
    int saved = errno;
    tell_watched(l, SAYS_DRAIN);
    errno = saved;
}

static void hear_of_drain(const lifeline *l)
{
    if (l->drain)
        l->drain();
    if (l->mesh->rank == 0)
        tell_watched(l, SAYS_DRAIN);
}

static void hear(const lifeline *l, int rank)
{
    error said = {0};
    int fd = l->mesh->fds[rank][LIFELINE];
    bool has_spoken = recv(fd, said.message, 1, MSG_DONTWAIT) > 0;
    if (has_spoken && said.message[0] == SAYS_DRAIN)
        hear_of_drain(l);
    if (has_spoken && (said.message[0] == SAYS_DRAIN || said.message[0] == SAYS_ALIVE))
        return;
    recv(fd, said.message + 1, sizeof said.message - 2, MSG_DONTWAIT);
    if (!l->is_quiet)
        log_error("rank %d%s%s", rank, has_spoken ? ": " : " has gone, so this worker ends", said.message);
    _exit(1);
}

/* Beats are counted instead of seconds, so that a pause of the whole machine is nobody's silence. */
static void beat(const lifeline *l, int *n_silent_beats)
{
    tell_watched(l, SAYS_ALIVE);
    for (int rank = 0; rank < count_watched(l); rank++) {
        if (rank != l->mesh->rank && ++n_silent_beats[rank] > FROZEN_BEATS) {
            log_error("rank %d is frozen, so this worker ends", rank);
            _exit(1);
        }
    }
}

static void *watch(void *argument)
{
    const lifeline *l = argument;
    int n_watched = count_watched(l);
    struct pollfd fds[RANK_LIMIT + 1] = {0};
    for (int i = 0; i < n_watched; i++)
        fds[i] = (struct pollfd){.fd = l->mesh->fds[i][LIFELINE], .events = POLLIN};
    fds[n_watched] = (struct pollfd){.fd = l->stop_fd, .events = POLLIN};
    int n_silent_beats[RANK_LIMIT] = {0};
    for (int64_t beat_ms = 0;;) {
        int64_t now_ms = clock_ms();
        if (now_ms >= beat_ms) {
            beat(l, n_silent_beats);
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
            hear(l, rank);
        }
    }
}

bool lifeline_start(lifeline *l, error *err)
{
    l->stop_fd = eventfd(0, EFD_CLOEXEC);
    CHECK(l->stop_fd >= 0);
    if (!pthread_create(&l->watcher, NULL, watch, l))
        return true;
    close(l->stop_fd);
    return FAIL(err, "cannot start a thread");
}

void lifeline_stop(lifeline *l)
{
    eventfd_write(l->stop_fd, 1);
    pthread_join(l->watcher, NULL);
    close(l->stop_fd);
}
