/* A stand-in for libnccl.so.2 that moves host memory over a socket, for testing without a GPU.
 *
 * It keeps the habits that make NCCL hard to use: calls finish later; operations match by order alone; an
 * operation whose peer is gone holds its stream until the communicator is aborted; and two ranks must not
 * seem to be on one GPU. Misuse that would hang or corrupt the real one ends the process. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "transfer/nccl_library.h"

#define REQUIRE(condition)                                                                                   \
    ((condition) ? (void)0 : (fprintf(stderr, "NCCL misuse: %s\n", #condition), abort()))

enum { INVALID_USAGE = 5, REMOTE_ERROR = 6, POLL_MS = 2 };

typedef struct {
    struct sockaddr_un address;
    socklen_t length;
    int listener; /* in the process that made it */
} meeting;

_Static_assert(sizeof(meeting) <= sizeof(nccl_id), "an id holds a meeting");

struct nccl_comm {
    meeting meeting;
    int rank, socket;
    pthread_t thread; /* of the last call */
    atomic_int state;
    atomic_bool aborted;
    backend_stream *stream;
    char *data;
    size_t bytes;
    bool sends;
};

struct backend_stream {
    atomic_bool busy;
};

static bool await_fd(const nccl_comm *c, int fd, short events)
{
    while (!c->aborted) {
        if (poll(&(struct pollfd){.fd = fd, .events = events}, 1, POLL_MS) > 0)
            return true;
    }
    return false;
}

static bool pump(const nccl_comm *c, bool sends, void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        if (!await_fd(c, c->socket, sends ? POLLOUT : POLLIN))
            return false;
        char *at = (char *)data + done;
        ssize_t n = sends ? send(c->socket, at, bytes - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                          : recv(c->socket, at, bytes - done, MSG_DONTWAIT);
        if (n == 0 || (n < 0 && errno != EAGAIN))
            return false;
        done += n > 0 ? n : 0;
    }
    return true;
}

static bool swap(const nccl_comm *c, void *own, void *other, size_t bytes)
{
    return pump(c, true, own, bytes) && pump(c, false, other, bytes);
}

static void *meet(void *argument)
{
    nccl_comm *c = argument;
    const meeting *m = &c->meeting;
    bool met;
    if (c->rank == 0) {
        met = await_fd(c, m->listener, POLLIN) &&
              (c->socket = accept4(m->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;
        close(m->listener);
    } else {
        c->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        met = connect(c->socket, (const struct sockaddr *)&m->address, m->length) == 0;
    }
    const char *host = getenv("NCCL_HOSTID");
    char own[64] = {0}, other[64];
    snprintf(own, sizeof own, "%s", host ? host : "");
    if (!met || !swap(c, own, other, sizeof own))
        c->state = REMOTE_ERROR;
    else
        c->state = memcmp(own, other, sizeof own) ? NCCL_SUCCESS : INVALID_USAGE;
    return NULL;
}

static void *run_operation(void *argument)
{
    nccl_comm *c = argument;
    c->stream->busy = true;
    c->state = NCCL_SUCCESS;
    size_t own[] = {c->bytes, c->sends}, other[2];
    bool matched = swap(c, own, other, sizeof own);
    REQUIRE(!matched || (own[0] == other[0] && own[1] != other[1]));
    if (!matched || !pump(c, c->sends, c->data, c->bytes)) {
        c->state = REMOTE_ERROR;
        await_fd(c, -1, 0);
    }
    c->stream->busy = false;
    return NULL;
}

static int post(bool sends, void *data, size_t count, int type, int peer, nccl_comm *c,
                backend_stream *stream)
{
    REQUIRE(c->state == NCCL_SUCCESS && !stream->busy && type == NCCL_UINT8 && peer == !c->rank);
    pthread_join(c->thread, NULL);
    c->stream = stream;
    c->data = data;
    c->bytes = count;
    c->sends = sends;
    c->state = NCCL_IN_PROGRESS;
    REQUIRE(pthread_create(&c->thread, NULL, run_operation, c) == 0);
    return NCCL_IN_PROGRESS;
}

/* NOLINTBEGIN(readability-identifier-naming): these are NCCL's names. */
int ncclGetVersion(int *version)
{
    const char *wanted = getenv("STANDIN_NCCL_VERSION");
    *version = wanted ? (int)strtol(wanted, NULL, 10) : 22809;
    return NCCL_SUCCESS;
}

int ncclGetUniqueId(nccl_id *id)
{
    meeting m = {.address.sun_family = AF_UNIX,
                 .length = sizeof m.address,
                 .listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    struct sockaddr *address = (struct sockaddr *)&m.address;
    /* Given only a family, the kernel picks a name. */
    REQUIRE(m.listener >= 0 && bind(m.listener, address, sizeof(sa_family_t)) == 0 &&
            listen(m.listener, 1) == 0 && getsockname(m.listener, address, &m.length) == 0);
    memcpy(id, &m, sizeof m);
    return NCCL_SUCCESS;
}

int ncclCommInitRankConfig(nccl_comm **comm, int n_ranks, nccl_id id, int rank, nccl_config *config)
{
    REQUIRE(n_ranks == 2 && config->magic == NCCL_CONFIG_MAGIC && config->blocking == 0);
    nccl_comm *c = *comm = malloc(sizeof *c);
    REQUIRE(c);
    *c = (nccl_comm){.rank = rank, .socket = -1, .state = NCCL_IN_PROGRESS};
    memcpy(&c->meeting, &id, sizeof c->meeting);
    REQUIRE(pthread_create(&c->thread, NULL, meet, c) == 0);
    return NCCL_IN_PROGRESS;
}

int ncclCommGetAsyncError(nccl_comm *c, int *result)
{
    *result = c->state;
    return NCCL_SUCCESS;
}

int ncclCommAbort(nccl_comm *c)
{
    c->aborted = true;
    pthread_join(c->thread, NULL);
    if (c->socket >= 0)
        close(c->socket);
    free(c);
    return NCCL_SUCCESS;
}

/* Transfers use no groups. */
int ncclGroupStart(void)
{
    return INVALID_USAGE;
}

int ncclGroupEnd(void)
{
    return INVALID_USAGE;
}

int ncclSend(const void *data, size_t count, int type, int peer, nccl_comm *c, backend_stream *stream)
{
    return post(true, (void *)data, count, type, peer, c, stream);
}

int ncclRecv(void *data, size_t count, int type, int peer, nccl_comm *c, backend_stream *stream)
{
    return post(false, data, count, type, peer, c, stream);
}

const char *ncclGetErrorString(int result)
{
    return result == INVALID_USAGE ? "invalid usage" : "remote process exited";
}

const char *ncclGetLastError(nccl_comm *c)
{
    (void)c;
    return "(in the stand-in)";
}
/* NOLINTEND(readability-identifier-naming) */

static backend_stream *stream_open(backend *b, error *err)
{
    (void)b, (void)err;
    return calloc(1, sizeof(backend_stream));
}

static bool stream_wait(backend *b, backend_stream *stream, error *err)
{
    (void)b, (void)err;
    while (stream->busy)
        usleep(100);
    return true;
}

static void stream_close(backend *b, backend_stream *stream)
{
    stream_wait(b, stream, NULL);
    free(stream);
}

/* Gives a CPU backend the streams that these operations run on. */
void standin_add_streams(backend *b)
{
    b->stream_open = stream_open;
    b->stream_wait = stream_wait;
    b->stream_close = stream_close;
}
