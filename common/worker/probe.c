#include "worker/probe.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/buf.h"
#include "base/clock.h"
#include "base/macros.h"
#include "base/net.h"

enum { OUT_OF_FILES_PAUSE_MS = 100 };

static const char *const STATE_NAMES[] = {[VITALS_LOADING] = "loading",
                                          [VITALS_READY] = "ready",
                                          [VITALS_DRAINING] = "draining",
                                          [VITALS_STUCK] = "stuck"};

typedef struct {
    int fd;
    int64_t deadline_ms;
    buf request;
} client;

struct probe {
    const vitals *vitals;
    const char *leader;
    net_address address;
    int listener, stop_fd;
    pthread_t thread;
    VEC(client) clients; /* the thread's; oldest first */
};

/* So short that a new connection's buffer always takes it. */
static void reply(const client *c, const char *status, const char *word)
{
    bool has_body = strncmp(buf_text(&c->request), "HEAD ", 5) != 0;
    buf text = {0};
    buf_format(&text,
               "HTTP/1.1 %s\r\nContent-Type: text/plain\r\nContent-Length: %zu\r\nAllow: GET, HEAD\r\n"
               "Connection: close\r\n\r\n",
               status, strlen(word) + 1);
    if (has_body)
        buf_format(&text, "%s\n", word);
    send(c->fd, text.data, text.length, MSG_NOSIGNAL);
    buf_free(&text);
}

static bool names_path(const char *target, const char *path)
{
    return strcspn(target, " ?") == strlen(path) && strncmp(target, path, strlen(path)) == 0;
}

static void answer(const probe *p, const client *c)
{
    const char *request = buf_text(&c->request);
    if (strncmp(request, "GET ", 4) != 0 && strncmp(request, "HEAD ", 5) != 0) {
        reply(c, "405 Method Not Allowed", "only GET and HEAD are served");
        return;
    }
    const char *target = strchr(request, ' ') + 1;
    if (p->leader && names_path(target, "/leader")) {
        reply(c, "200 OK", p->leader);
        return;
    }
    bool asks_ready = names_path(target, "/ready");
    if (!asks_ready && !names_path(target, "/health")) {
        reply(c, "404 Not Found", "only /health and /ready are served");
        return;
    }
    vitals_state state = vitals_get(p->vitals, clock_ms());
    bool good = asks_ready ? state == VITALS_READY : state != VITALS_STUCK;
    reply(c, good ? "200 OK" : "503 Service Unavailable", STATE_NAMES[state]);
}

/* False once the client is done with. */
static bool read_request(const probe *p, client *c)
{
    char block[PROBE_MAX_REQUEST_BYTES];
    ssize_t got = recv(c->fd, block, sizeof block - c->request.length, 0);
    if (got <= 0)
        return got < 0 && (errno == EAGAIN || errno == EINTR);
    buf_append(&c->request, block, (size_t)got);
    if (strstr(c->request.data, "\n\r\n") || strstr(c->request.data, "\n\n"))
        answer(p, c);
    else if (c->request.length == sizeof block)
        reply(c, "431 Request Header Fields Too Large", "the request is too long");
    else
        return true;
    return false;
}

static void dismiss(probe *p, size_t index)
{
    close(p->clients.items[index].fd);
    buf_free(&p->clients.items[index].request);
    vec_remove(&p->clients, index);
}

static void admit(probe *p)
{
    int fd = accept4(p->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE)
            poll(NULL, 0, OUT_OF_FILES_PAUSE_MS);
        return;
    }
    if (p->clients.count == PROBE_MAX_CLIENTS)
        dismiss(p, 0);
    vec_push(&p->clients, (client){.fd = fd, .deadline_ms = clock_ms() + PROBE_PATIENCE_MS});
}

/* False when told to stop. */
static bool take_turn(probe *p)
{
    enum { STOP, LISTENER, FIRST_CLIENT };
    struct pollfd fds[FIRST_CLIENT + PROBE_MAX_CLIENTS] = {{p->stop_fd, POLLIN, 0}, {p->listener, POLLIN, 0}};
    size_t n_clients = p->clients.count;
    for (size_t i = 0; i < n_clients; i++)
        fds[FIRST_CLIENT + i] = (struct pollfd){p->clients.items[i].fd, POLLIN, 0};
    int64_t left_ms = n_clients ? p->clients.items[0].deadline_ms - clock_ms() : 0;
    poll(fds, FIRST_CLIENT + n_clients, n_clients ? (int)MAX(left_ms, 0) : -1);

    int64_t now_ms = clock_ms();
    for (size_t i = n_clients; i-- > 0;) {
        client *c = &p->clients.items[i];
        if ((fds[FIRST_CLIENT + i].revents && !read_request(p, c)) || now_ms >= c->deadline_ms)
            dismiss(p, i);
    }
    if (fds[LISTENER].revents)
        admit(p);
    return !fds[STOP].revents;
}

static void *serve(void *argument)
{
    probe *p = argument;
    pthread_setname_np(pthread_self(), "probe");
    while (take_turn(p)) {
    }
    while (p->clients.count)
        dismiss(p, 0);
    vec_free(&p->clients);
    return NULL;
}

static int listen_on(const char *host, int port, net_address *bound, error *err)
{
    int fd = net_bind(host, port, bound, err);
    if (fd < 0 || listen(fd, SOMAXCONN) == 0)
        return fd;
    error_set(err, "cannot listen on %s port %d: %s", host, port, strerror(errno));
    close(fd);
    return -1;
}

probe *probe_open(const char *host, int port, const vitals *v, const char *leader, error *err)
{
    net_address address;
    int listener = listen_on(host, port, &address, err);
    if (listener < 0) {
        error_prefix(err, "--probe-port");
        return NULL;
    }
    probe *p = xmalloc(sizeof *p);
    *p = (probe){.vitals = v,
                 .leader = leader,
                 .address = address,
                 .listener = listener,
                 .stop_fd = eventfd(0, EFD_CLOEXEC)};
    CHECK(p->stop_fd >= 0 && pthread_create(&p->thread, NULL, serve, p) == 0);
    return p;
}

void probe_close(probe *p)
{
    if (!p)
        return;
    eventfd_write(p->stop_fd, 1);
    pthread_join(p->thread, NULL);
    close(p->stop_fd);
    close(p->listener);
    free(p);
}

int probe_port(const probe *p)
{
    return net_port(&p->address);
}
