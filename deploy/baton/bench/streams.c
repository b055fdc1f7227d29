#include "deploy/baton/bench/streams.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/macros.h"
#include "deploy/baton/client/http_steps.h"

enum { MAX_EVENTS = 256, RECEIVE_BYTES = 16 << 10 };

struct streams {
    CURLM *multi;
    int epoll_fd;
    int64_t timer_us; /* when libcurl wants a call; INT64_MAX for never */
    stream_handler *on_end;
    void *context;
};

static int on_socket(CURL *curl, curl_socket_t fd, int wanted, void *context, void *unused)
{
    (void)curl, (void)unused;
    const streams *pool = context;
    struct epoll_event event = {
        .events = (wanted & CURL_POLL_IN ? EPOLLIN : 0) | (wanted & CURL_POLL_OUT ? EPOLLOUT : 0),
        .data.fd = fd,
    };
    if (wanted == CURL_POLL_REMOVE)
        epoll_ctl(pool->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    else if (epoll_ctl(pool->epoll_fd, EPOLL_CTL_MOD, fd, &event) != 0)
        epoll_ctl(pool->epoll_fd, EPOLL_CTL_ADD, fd, &event); /* If this fails, the request times out. */
    return 0;
}

static int on_timer(CURLM *multi, long wait_ms, void *context)
{
    (void)multi;
    streams *pool = context;
    pool->timer_us = wait_ms < 0 ? INT64_MAX : clock_us() + wait_ms * 1000;
    return 0;
}

streams *streams_create(stream_handler *on_end, void *context, error *err)
{
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0) {
        error_set(err, "cannot watch sockets: %s", strerror(errno));
        return NULL;
    }
    streams *pool = xmalloc(sizeof *pool);
    *pool = (streams){curl_multi_init(), epoll_fd, INT64_MAX, on_end, context};
    CHECK(pool->multi);
    curl_multi_setopt(pool->multi, CURLMOPT_SOCKETFUNCTION, on_socket);
    curl_multi_setopt(pool->multi, CURLMOPT_SOCKETDATA, pool);
    curl_multi_setopt(pool->multi, CURLMOPT_TIMERFUNCTION, on_timer);
    curl_multi_setopt(pool->multi, CURLMOPT_TIMERDATA, pool);
    curl_multi_setopt(pool->multi, CURLMOPT_MAXCONNECTS, (long)INT32_MAX);
    return pool;
}

void streams_free(streams *pool)
{
    if (!pool)
        return;
    curl_multi_cleanup(pool->multi);
    close(pool->epoll_fd);
    free(pool);
}

static void detach(streams *pool, stream *s, CURLcode code)
{
    s->outcome = HTTP_GAVE_UP;
    s->timed_out = code == CURLE_OPERATION_TIMEDOUT;
    if (s->handle) {
        curl_multi_remove_handle(pool->multi, s->handle);
        s->outcome = http_end(s->client, code);
    }
    http_client_free(s->client);
    s->client = s->handle = NULL;
}

void streams_start(streams *pool, stream *s)
{
    s->client = http_client_create();
    s->handle = http_begin(s->client, &s->request, &s->response, &s->err);
    if (!s->handle) {
        detach(pool, s, CURLE_FAILED_INIT);
        pool->on_end(pool->context, s);
        return;
    }
    curl_easy_setopt(s->handle, CURLOPT_PRIVATE, s);
    curl_easy_setopt(s->handle, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    /* HTTP/2 would put the streams behind one another on a single connection. */
    curl_easy_setopt(s->handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    CHECK(curl_multi_add_handle(pool->multi, s->handle) == CURLM_OK);
}

void streams_cancel(streams *pool, stream *s)
{
    detach(pool, s, CURLE_ABORTED_BY_CALLBACK);
}

static void drive(streams *pool, curl_socket_t fd, int ready)
{
    int count;
    curl_multi_socket_action(pool->multi, fd, ready, &count);
    for (const CURLMsg *message; (message = curl_multi_info_read(pool->multi, &count));) {
        char *s;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &s);
        detach(pool, (stream *)s, message->data.result);
        pool->on_end(pool->context, (stream *)s);
    }
}

/* Sleeps in ppoll, since epoll_wait would round to milliseconds and send requests late. */
static int await_events(const streams *pool, struct epoll_event *events, int64_t wait_us)
{
    int count = epoll_wait(pool->epoll_fd, events, MAX_EVENTS, 0);
    if (count != 0 || wait_us <= 0)
        return count;
    struct timespec wait = {wait_us / 1000000, wait_us % 1000000 * 1000};
    ppoll(&(struct pollfd){.fd = pool->epoll_fd, .events = POLLIN}, 1, &wait, NULL);
    return epoll_wait(pool->epoll_fd, events, MAX_EVENTS, 0);
}

void streams_poll(streams *pool, int64_t wait_us)
{
    struct epoll_event events[MAX_EVENTS];
    int64_t until_timer_us = pool->timer_us - clock_us();
    int count = await_events(pool, events, MIN(wait_us, until_timer_us));
    for (int i = 0; i < count; i++) {
        /* Reading finds an error too, but only after the bytes that came before it. */
        bool readable = events[i].events & (EPOLLIN | EPOLLERR | EPOLLHUP),
             writable = events[i].events & EPOLLOUT;
        drive(pool, events[i].data.fd, (readable ? CURL_CSELECT_IN : 0) | (writable ? CURL_CSELECT_OUT : 0));
    }
    if (clock_us() >= pool->timer_us) {
        pool->timer_us = INT64_MAX;
        drive(pool, CURL_SOCKET_TIMEOUT, 0);
        long wait_ms; /* libcurl does not announce a timer again that has not changed. */
        curl_multi_timeout(pool->multi, &wait_ms);
        on_timer(pool->multi, wait_ms, pool);
    }
}
