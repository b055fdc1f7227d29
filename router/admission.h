/* Places for choices, of which a router and each tenant have so many. An open request always holds one, and
 * gets more as they come free, so one with more choices than there are places runs in parts. It does no I/O.
 * Loop thread only. */
#pragma once

#include <sys/queue.h>

#include "router/access/keys.h"
#include "router/api/api_error.h"

typedef struct admission admission;

/* One request's places. Its owner sets `owner`, and leaves the rest to these functions. */
typedef struct ticket {
    void *owner;
    struct account *account;
    TAILQ_ENTRY(ticket) entry;
    int64_t priority, serial;
    int n_running, n_waiting; /* choices */
} ticket;

admission *admission_create(int n_places);

/* Every ticket must have left. */
void admission_free(admission *a);

/* Whether a request would be admitted now. A tenant with less than an even share of the places is, even when
 * others have taken them all, until twice as many are in use. */
bool admission_has_room(const admission *a, const tenant *t, api_error *err);

/* For a request that has room. */
void admission_enter(admission *a, ticket *k, const tenant *t);
void admission_leave(admission *a, ticket *k);

/* Once for each ticket. Its choices then wait for admission_next. */
void admission_ask(admission *a, ticket *k, int n_choices, int64_t priority);
void admission_end_choice(admission *a, ticket *k);

/* The ticket that is to start one more choice now, or NULL. The tenant with the fewest places goes first, and
 * its requests by priority and then by age. */
ticket *admission_next(admission *a);
