#include "group/mesh.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"

enum { MESH_VERSION = 2, GREETING_MS = 5000, REDIAL_MS = 50, SLOW_REDIAL_MS = 1000, QUIET_MS = 5000 };

/* A host that has gone silent is noticed within about eight seconds. */
enum { KEEP_ALIVE_IDLE_S = 2, KEEP_ALIVE_COUNT = 3 };

/* From the rank that dials, after a challenge. The other answers with its own proof. */
typedef struct {
    uint32_t version, rank, n_ranks, line;
    uint64_t port; /* where it takes the ranks above it */
    uint64_t challenges[2];
    digest proof;
} greeting;

typedef struct {
    mesh *mesh;
    const ranks_config *config;
    int listener;
    net_address addresses[RANK_LIMIT];
    int64_t deadline_ms;
} meeting;

static digest prove(const cluster_key *key, const greeting *g, bool answers)
{
    hmac *mac = hmac_create(&key->secret, sizeof key->secret);
    hmac_add(mac, answers ? "ranks, answer" : "ranks, dialer", sizeof "ranks, answer");
    hmac_add(mac, g, offsetof(greeting, proof));
    digest proof = hmac_finish(mac);
    hmac_free(mac);
    return proof;
}

static bool proves(const digest *proof, const cluster_key *key, const greeting *g, bool answers)
{
    digest wanted = prove(key, g, answers);
    uint8_t difference = 0;
    for (size_t i = 0; i < sizeof wanted.bytes; i++)
        difference |= wanted.bytes[i] ^ proof->bytes[i];
    return !difference;
}

static void tune(int fd)
{
    struct timeval patience = {.tv_sec = GREETING_MS / 1000}; /* later calls never block */
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEP_ALIVE_IDLE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEP_ALIVE_IDLE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){KEEP_ALIVE_COUNT}, sizeof(int));
}

static bool say(int fd, const void *data, size_t bytes)
{
    return send(fd, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static bool hear(int fd, void *data, size_t bytes)
{
    return recv(fd, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static bool greet(const meeting *m, int fd, int line, error *err)
{
    const ranks_config *c = m->config;
    greeting g = {MESH_VERSION,     c->rank, c->n_ranks, line, net_port(&m->addresses[c->rank]),
                  {0, random_id()}, {{0}}};
    digest answer;
    if (!hear(fd, &g.challenges[0], sizeof g.challenges[0]))
        return FAIL(err, "it does not answer");
    g.proof = prove(&c->key, &g, false);
    return (say(fd, &g, sizeof g) && hear(fd, &answer, sizeof answer) &&
            proves(&answer, &c->key, &g, true)) ||
           FAIL(err, "its cluster token, --tp, --dp or version differs");
}

static bool dial(const meeting *m, int rank, int line, error *err)
{
    const net_address *to = &m->addresses[rank];
    int fd = socket(to->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL(err, "%s", strerror(errno));
    tune(fd);
    if ((connect(fd, &to->any, sizeof *to) == 0 || FAIL(err, "%s", strerror(errno))) &&
        greet(m, fd, line, err)) {
        m->mesh->fds[rank][line] = fd;
        return true;
    }
    close(fd);
    return false;
}

/* The leader may start later, and its name may not resolve until then. */
static bool dial_rank(meeting *m, int rank, error *err)
{
    char host[NET_HOST_SIZE];
    int port = 0;
    if (rank == 0 && !net_split(m->config->leader, host, &port, err))
        return false;
    int64_t warn_ms = clock_ms() + QUIET_MS;
    for (int line = 0; line < N_MESH_LINES;) {
        if ((rank || net_resolve_local(host, port, &m->addresses[0], err)) && dial(m, rank, line, err)) {
            line++;
        } else if (line || rank || clock_ms() >= m->deadline_ms) {
            error_prefix(err, "cannot reach rank %d", rank);
            return false;
        } else {
            if (clock_ms() >= warn_ms) {
                log_warn("still waiting for rank 0 at %s: %s", m->config->leader, err->message);
                warn_ms = INT64_MAX;
            }
            poll(NULL, 0, warn_ms == INT64_MAX ? SLOW_REDIAL_MS : REDIAL_MS);
        }
    }
    return true;
}

static bool admit(meeting *m, int fd, const net_address *from)
{
    const ranks_config *c = m->config;
    uint64_t challenge = random_id();
    greeting g;
    tune(fd);
    if (!say(fd, &challenge, sizeof challenge) || !hear(fd, &g, sizeof g) || g.challenges[0] != challenge ||
        !proves(&g.proof, &c->key, &g, false) || g.version != MESH_VERSION ||
        g.n_ranks != (uint32_t)c->n_ranks || g.rank <= (uint32_t)c->rank || g.rank >= g.n_ranks ||
        g.line >= N_MESH_LINES)
        return false;
    digest answer = prove(&c->key, &g, true);
    if (!say(fd, &answer, sizeof answer))
        return false;
    int *slot = &m->mesh->fds[g.rank][g.line];
    if (*slot >= 0) /* that rank has started again */
        close(*slot);
    *slot = fd;
    m->addresses[g.rank] = *from;
    net_set_port(&m->addresses[g.rank], (int)g.port);
    return true;
}

static int first_missing_rank(const mesh *m)
{
    for (int rank = m->rank + 1; rank < m->n_ranks; rank++)
        for (int line = 0; line < N_MESH_LINES; line++)
            if (m->fds[rank][line] < 0)
                return rank;
    return 0;
}

static bool admit_higher_ranks(meeting *m, error *err)
{
    bool has_warned = false;
    for (int missing; (missing = first_missing_rank(m->mesh));) {
        int64_t left_ms = m->deadline_ms - clock_ms();
        if (left_ms <= 0)
            return FAIL(err, "rank %d did not join within %d s", missing, m->config->patience_ms / 1000);
        poll(&(struct pollfd){.fd = m->listener, .events = POLLIN}, 1, (int)left_ms);
        net_address from = {0};
        int fd = accept4(m->listener, &from.any, &(socklen_t){sizeof from}, SOCK_CLOEXEC);
        if (fd < 0 || admit(m, fd, &from))
            continue;
        close(fd);
        char text[NET_TEXT_SIZE];
        if (!has_warned)
            log_warn("refused %s as a rank: its cluster token, --tp, --dp or version differs",
                     net_format(&from, text));
        has_warned = true;
    }
    return true;
}

static bool share_addresses(meeting *m, error *err)
{
    rank_bytes sends[RANK_LIMIT] = {0}, receives[RANK_LIMIT] = {0};
    rank_bytes table = {m->addresses + 1, (m->mesh->n_ranks - 1) * sizeof *m->addresses};
    for (int rank = 1; rank < m->mesh->n_ranks && m->mesh->rank == 0; rank++)
        sends[rank] = table;
    receives[0] = table;
    if (!mesh_exchange(m->mesh, RANK_STEPS, sends, receives, MESH_NO_LIMIT, err))
        return false;
    /* The ranks beside the leader may have reached it over loopback, which means something else here. */
    for (int rank = 1; rank < m->mesh->rank; rank++) {
        int port = net_port(&m->addresses[rank]);
        if (net_is_loopback(&m->addresses[rank]))
            m->addresses[rank] = m->addresses[0];
        net_set_port(&m->addresses[rank], port);
    }
    return true;
}

int ranks_listen(const char *host, int port, net_address *bound, error *err)
{
    int fd = net_bind(host, port, bound, err);
    if (fd < 0 || listen(fd, RANK_LIMIT * N_MESH_LINES) == 0)
        return fd;
    error_set(err, "cannot listen for ranks: %s", strerror(errno));
    close(fd);
    return -1;
}

/* Each rank dials those below it, and learns where they are from the leader. */
bool mesh_open(mesh *m, const ranks_config *config, error *err)
{
    *m = (mesh){config->rank, config->n_ranks, xmalloc(config->n_ranks * sizeof *m->fds)};
    memset(m->fds, -1, config->n_ranks * sizeof *m->fds);
    meeting meet = {m, config, config->listener, .deadline_ms = clock_ms() + config->patience_ms};
    getsockname(meet.listener, &meet.addresses[m->rank].any, &(socklen_t){sizeof(net_address)});
    bool ok =
        (m->rank ? dial_rank(&meet, 0, err) : admit_higher_ranks(&meet, err)) && share_addresses(&meet, err);
    for (int rank = 1; rank < m->rank && ok; rank++)
        ok = dial_rank(&meet, rank, err);
    ok = ok && admit_higher_ranks(&meet, err);
    close(meet.listener);
    return ok;
}

void mesh_close(mesh *m)
{
    for (int rank = 0; rank < m->n_ranks; rank++)
        for (int line = 0; line < N_MESH_LINES; line++)
            if (m->fds[rank][line] >= 0)
                close(m->fds[rank][line]);
    free(m->fds);
}

/* Moves what the socket will take or has. False if it is closed. */
static bool move_some(int fd, rank_bytes *left, bool sends)
{
    if (!left->bytes)
        return true;
    ssize_t n = sends ? send(fd, left->data, left->bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                      : recv(fd, left->data, left->bytes, MSG_DONTWAIT);
    if (n > 0)
        *left = (rank_bytes){(char *)left->data + n, left->bytes - n};
    return n > 0 || (n < 0 && (errno == EAGAIN || errno == EINTR));
}

bool mesh_exchange(const mesh *m, int line, const rank_bytes *sends, const rank_bytes *receives,
                   int silence_ms, error *err)
{
    rank_bytes out[RANK_LIMIT], in[RANK_LIMIT];
    memcpy(out, sends, m->n_ranks * sizeof *out);
    memcpy(in, receives, m->n_ranks * sizeof *in);
    for (;;) {
        struct pollfd waiting[RANK_LIMIT];
        int n_waiting = 0;
        for (int rank = 0; rank < m->n_ranks; rank++) {
            int fd = m->fds[rank][line];
            if (rank == m->rank)
                continue;
            if (!move_some(fd, &out[rank], true) || !move_some(fd, &in[rank], false))
                return FAIL(err, "lost rank %d", rank);
            short events = (short)((out[rank].bytes ? POLLOUT : 0) | (in[rank].bytes ? POLLIN : 0));
            if (events)
                waiting[n_waiting++] = (struct pollfd){.fd = fd, .events = events};
        }
        if (!n_waiting)
            return true;
        if (poll(waiting, n_waiting, silence_ms) == 0)
            return FAIL(err, "a rank has not answered for %d s", silence_ms / 1000);
    }
}
