/* Fetches https URLs from listed hosts. All transfers share one thread of its own, as a TLS handshake can
 * take long, and none waits for another. These functions are for the loop's thread. */
#pragma once

#include <event2/event.h>

#include "base/buf.h"
#include "router/fetch/budget.h"
#include "router/fetch/hosts.h"

enum { FETCH_MAX_REDIRECTS = 3 };

typedef struct fetcher fetcher;

typedef enum { FETCH_DONE, FETCH_FAILED, FETCH_NO_MEMORY } fetch_outcome;

/* The caller sets the first group, and then leaves it all alone until `done` is called from the loop. */
typedef struct {
    const char *url;
    buf *file;
    size_t room_bytes;
    int64_t deadline_ms;
    size_t *held_bytes; /* what the file has taken from the budget is added */
    void (*done)(void *context);
    void *context;

    fetch_outcome outcome;
    error why; /* if it failed */
    atomic_bool cancelled;
} fetch;

/* `hosts` and `memory` outlive it. */
fetcher *fetcher_create(struct event_base *base, const host_list *hosts, budget *memory);

/* Every fetch must have been cancelled. It completes them. */
void fetcher_free(fetcher *f);

/* The caller bounds the number of fetches. */
void fetcher_start(fetcher *f, fetch *job);

/* Makes it fail soon, unless it is over. */
void fetcher_cancel(fetcher *f, fetch *job);
