#include "router/fetch/fetcher.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/mailbox.h"
#include "base/vec.h"

enum { IDLE_POLL_MS = 60000, KEPT_CONNECTIONS = 32 };

typedef struct {
    fetcher *fetcher;
    fetch *job;
    CURL *curl;
    CURLU *url;
    int n_redirects;
} transfer;

struct fetcher {
    const host_list *hosts;
    budget *memory;
    mailbox *asked, *finished; /* of fetch pointers */
    struct event *completion;
    pthread_t thread;
    atomic_bool stopping;

    CURLM *multi;
    VEC(transfer *) running; /* the thread's own */
};

static long status_of(const transfer *t)
{
    long status = 0;
    curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* A redirect's body counts against the room too, so that it cannot be endless. */
static size_t on_data(char *data, size_t size, size_t count, void *context)
{
    transfer *t = context;
    fetch *job = t->job;
    size_t length = size * count;
    if (length > job->room_bytes) {
        error_set(&job->why, "with it the request's files are larger than --max-body-mib");
        return 0;
    }
    job->room_bytes -= length;
    if (status_of(t) != 200)
        return length;
    if (!budget_take(t->fetcher->memory, length, job->held_bytes)) {
        job->outcome = FETCH_NO_MEMORY;
        return 0;
    }
    buf_append(job->file, data, length);
    return length;
}

static CURL *create_handle(transfer *t)
{
    CURL *curl = curl_easy_init();
    CHECK(curl && curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "https") == CURLE_OK);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, t);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    /* Else giving up on a silent name server would make every transfer wait for it. */
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
    const char *authorities = getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        curl_easy_setopt(curl, CURLOPT_CAINFO, authorities);
    return curl;
}

static bool request(transfer *t, const char *url)
{
    CURLU *admitted = host_list_admit(t->fetcher->hosts, url, &t->job->why);
    if (!admitted)
        return false;
    int64_t left_ms = t->job->deadline_ms - clock_ms();
    curl_easy_setopt(t->curl, CURLOPT_TIMEOUT_MS, (long)MAX(left_ms, 1));
    curl_easy_setopt(t->curl, CURLOPT_CURLU, admitted);
    curl_url_cleanup(t->url);
    t->url = admitted;
    CHECK(curl_multi_add_handle(t->fetcher->multi, t->curl) == CURLM_OK);
    return true;
}

static void finish(transfer *t)
{
    fetcher *f = t->fetcher;
    size_t index = 0;
    while (f->running.items[index] != t)
        index++;
    vec_remove(&f->running, index);
    curl_multi_remove_handle(f->multi, t->curl);
    curl_easy_cleanup(t->curl);
    curl_url_cleanup(t->url);
    mailbox_post(f->finished, &t->job);
    free(t);
}

static void begin(fetcher *f, fetch *job)
{
    transfer *t = xmalloc(sizeof *t);
    *t = (transfer){.fetcher = f, .job = job, .curl = create_handle(t)};
    vec_push(&f->running, t);
    if (!request(t, job->url))
        finish(t);
}

/* The library would follow one to any host. */
static bool follow_redirect(transfer *t, const char *target)
{
    if (t->n_redirects++ == FETCH_MAX_REDIRECTS)
        return FAIL(&t->job->why, "its URL redirects more than %d times", FETCH_MAX_REDIRECTS);
    curl_multi_remove_handle(t->fetcher->multi, t->curl);
    if (request(t, target))
        return true;
    error_prefix(&t->job->why, "its URL redirects");
    return false;
}

static void on_response(transfer *t, CURLcode result)
{
    fetch *job = t->job;
    char *target = NULL;
    curl_easy_getinfo(t->curl, CURLINFO_REDIRECT_URL, &target);
    if (result == CURLE_OPERATION_TIMEDOUT) {
        error_set(&job->why, "the request's images were not fetched within --image-timeout");
    } else if (result != CURLE_OK) {
        if (!*job->why.message)
            error_set(&job->why, "it cannot be fetched: %s", curl_easy_strerror(result));
    } else if (status_of(t) == 200) {
        job->outcome = FETCH_DONE;
    } else if (!target) {
        error_set(&job->why, "its host answered with status %ld", status_of(t));
    } else if (follow_redirect(t, target)) {
        return;
    }
    finish(t);
}

static void advance(fetcher *f)
{
    for (fetch *job; mailbox_take(f->asked, &job);)
        begin(f, job);
    for (size_t i = f->running.count; i-- > 0;)
        if (f->running.items[i]->job->cancelled)
            finish(f->running.items[i]);
    int unused;
    curl_multi_perform(f->multi, &unused);
    for (const CURLMsg *message; (message = curl_multi_info_read(f->multi, &unused));) {
        char *t;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &t);
        on_response((transfer *)t, message->data.result);
    }
}

static void *serve(void *context)
{
    fetcher *f = context;
    while (!f->stopping) {
        curl_multi_poll(f->multi, NULL, 0, IDLE_POLL_MS, NULL);
        advance(f);
    }
    advance(f);
    return NULL;
}

static void complete(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    fetcher *f = context;
    for (fetch *job; mailbox_take(f->finished, &job);)
        job->done(job->context);
}

fetcher *fetcher_create(struct event_base *base, const host_list *hosts, budget *memory)
{
    fetcher *f = xcalloc(1, sizeof *f);
    f->hosts = hosts;
    f->memory = memory;
    f->asked = mailbox_create(sizeof(fetch *));
    f->finished = mailbox_create(sizeof(fetch *));
    f->completion = event_new(base, mailbox_fd(f->finished), EV_READ | EV_PERSIST, complete, f);
    CHECK(f->completion && event_add(f->completion, NULL) == 0);
    CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK && (f->multi = curl_multi_init()));
    curl_multi_setopt(f->multi, CURLMOPT_MAXCONNECTS, (long)KEPT_CONNECTIONS);
    CHECK(pthread_create(&f->thread, NULL, serve, f) == 0);
    return f;
}

void fetcher_free(fetcher *f)
{
    if (!f)
        return;
    f->stopping = true;
    curl_multi_wakeup(f->multi);
    pthread_join(f->thread, NULL);
    CHECK(!f->running.count);
    complete(-1, EV_READ, f);
    curl_multi_cleanup(f->multi);
    curl_global_cleanup();
    event_free(f->completion);
    mailbox_free(f->asked);
    mailbox_free(f->finished);
    vec_free(&f->running);
    free(f);
}

void fetcher_start(fetcher *f, fetch *job)
{
    job->outcome = FETCH_FAILED;
    job->why = (error){0};
    job->cancelled = false;
    mailbox_post(f->asked, &job);
    curl_multi_wakeup(f->multi);
}

void fetcher_cancel(fetcher *f, fetch *job)
{
    job->cancelled = true;
    curl_multi_wakeup(f->multi);
}
