#include "router/reload.h"

#include <signal.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/macros.h"

/* Polled, since a mounted secret changes by a link further up its path, which inotify on the file would miss.
 */
static const struct timeval PERIOD = {.tv_sec = 1};

/* What changes when a file is written or replaced. Zero for one that is absent. */
typedef struct {
    uint64_t inode, size, changed_ns;
    uint64_t is_stream; /* such as a pipe, which can be read only once */
} stamp;

typedef struct {
    const char *what, *paths[2]; /* NULL where there is none */
    bool (*load)(service *s, error *err);
    stamp loaded[2], seen[2];
} watched;

struct reloader {
    service *service;
    struct event *signal, *timer;
    watched all[2];
};

static bool load_keys(service *s, error *err)
{
    key_ring *fresh = key_ring_load(s->options->api_key, s->options->api_key_file, err);
    if (!fresh)
        return false;
    key_ring_free(s->keys);
    s->keys = fresh;
    return true;
}

static bool load_certificate(service *s, error *err)
{
    return http_server_reload_tls(s->http, err);
}

static stamp stamp_of(const char *path)
{
    struct stat file;
    if (!path || stat(path, &file) != 0)
        return (stamp){0};
    if (!S_ISREG(file.st_mode))
        return (stamp){.is_stream = true};
    return (stamp){.inode = file.st_ino,
                   .size = file.st_size,
                   .changed_ns = file.st_ctim.tv_sec * 1000000000ull + file.st_ctim.tv_nsec};
}

/* True if the files are as they were at the last look. */
static bool look(watched *w)
{
    stamp now[] = {stamp_of(w->paths[0]), stamp_of(w->paths[1])};
    bool is_still = memcmp(now, w->seen, sizeof now) == 0;
    memcpy(w->seen, now, sizeof now);
    return is_still;
}

static void reload(service *s, watched *w)
{
    memcpy(w->loaded, w->seen, sizeof w->seen);
    error err = {"only a regular file can be read again"};
    if (!w->seen[0].is_stream && !w->seen[1].is_stream && w->load(s, &err))
        log_info("reloaded the %s from %s", w->what, w->paths[0]);
    else
        log_error("keeping the old %s: %s", w->what, err.message);
}

/* A file that is still changing may be half written. */
static void on_event(evutil_socket_t fd, short what, void *context)
{
    (void)fd;
    reloader *r = context;
    for (watched *w = r->all; w < r->all + COUNT_OF(r->all); w++) {
        bool has_changed = look(w) && memcmp(w->seen, w->loaded, sizeof w->seen) != 0;
        if (w->paths[0] && (has_changed || what & EV_SIGNAL))
            reload(r->service, w);
    }
}

reloader *reloader_create(service *s)
{
    const options *o = s->options;
    reloader *r = xmalloc(sizeof *r);
    *r = (reloader){
        .service = s,
        .signal = evsignal_new(s->base, SIGHUP, on_event, r),
        .timer = event_new(s->base, -1, EV_PERSIST, on_event, r),
        .all = {{.what = "keys", .paths = {o->api_key_file}, .load = load_keys},
                {.what = "certificate", .paths = {o->tls_cert, o->tls_key}, .load = load_certificate}}};
    CHECK(r->signal && r->timer && event_add(r->signal, NULL) == 0);
    CHECK(!(o->api_key_file || o->tls_cert) || event_add(r->timer, &PERIOD) == 0);
    for (watched *w = r->all; w < r->all + COUNT_OF(r->all); w++) {
        look(w);
        memcpy(w->loaded, w->seen, sizeof w->seen);
    }
    return r;
}

void reloader_free(reloader *r)
{
    event_free(r->timer);
    event_free(r->signal);
    free(r);
}
