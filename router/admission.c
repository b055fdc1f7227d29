#include "router/admission.h"

#include "base/alloc.h"
#include "base/idmap.h"

TAILQ_HEAD(ticket_list, ticket);

/* Of a tenant with open requests. */
typedef struct account {
    uint64_t id;
    int limit, n_held;
    struct ticket_list asking; /* those with choices both running and waiting, the most urgent first */
    TAILQ_ENTRY(account) entry;
} account;

struct admission {
    int limit, n_held;
    int64_t n_entered;
    idmap accounts;
    TAILQ_HEAD(, account) asking; /* those that have such tickets */
    struct ticket_list idle;      /* whose own place is free for a waiting choice */
};

admission *admission_create(int n_places)
{
    admission *a = xcalloc(1, sizeof *a);
    a->limit = n_places;
    TAILQ_INIT(&a->asking);
    TAILQ_INIT(&a->idle);
    return a;
}

void admission_free(admission *a)
{
    if (!a)
        return;
    CHECK(!a->n_held);
    idmap_free(&a->accounts);
    free(a);
}

static bool is_under(int n_held, int limit)
{
    return !limit || n_held < limit;
}

/* For a tenant that holds so many places. */
static bool router_has_room(const admission *a, int n_held)
{
    int n_tenants = (int)a->accounts.count + !n_held;
    return a->n_held < a->limit || (n_held < a->limit / n_tenants && a->n_held < 2 * a->limit);
}

bool admission_has_room(const admission *a, const tenant *t, api_error *err)
{
    const account *own = idmap_get(&a->accounts, t->id);
    int n_held = own ? own->n_held : 0;
    if (!is_under(n_held, t->max_requests))
        return API_FAIL(err, 429, "too_many_requests", "",
                        "this API key is at its limit of %d requests at once, each choice counting as one",
                        t->max_requests);
    return router_has_room(a, n_held) ||
           API_FAIL(err, 429, "too_many_requests", "",
                    "the router is at its limit of %d requests at once, each choice counting as one",
                    a->limit);
}

static void hold(admission *a, account *own, int n_places)
{
    own->n_held += n_places;
    a->n_held += n_places;
}

static void enlist(admission *a, ticket *k)
{
    account *own = k->account;
    if (!k->n_waiting)
        return;
    if (!k->n_running) {
        TAILQ_INSERT_TAIL(&a->idle, k, entry);
        return;
    }
    if (TAILQ_EMPTY(&own->asking))
        TAILQ_INSERT_TAIL(&a->asking, own, entry);
    ticket *before = TAILQ_LAST(&own->asking, ticket_list);
    while (before &&
           (before->priority != k->priority ? before->priority > k->priority : before->serial > k->serial))
        before = TAILQ_PREV(before, ticket_list, entry);
    if (before)
        TAILQ_INSERT_AFTER(&own->asking, before, k, entry);
    else
        TAILQ_INSERT_HEAD(&own->asking, k, entry);
}

static void unlist(admission *a, ticket *k)
{
    account *own = k->account;
    if (!k->n_waiting)
        return;
    TAILQ_REMOVE(k->n_running ? &own->asking : &a->idle, k, entry);
    if (k->n_running && TAILQ_EMPTY(&own->asking))
        TAILQ_REMOVE(&a->asking, own, entry);
}

static int places_for(int n_running)
{
    return n_running ? n_running : 1;
}

static void set_choices(admission *a, ticket *k, int n_running, int n_waiting)
{
    CHECK(n_running >= 0 && n_waiting >= 0);
    unlist(a, k);
    hold(a, k->account, places_for(n_running) - places_for(k->n_running));
    k->n_running = n_running;
    k->n_waiting = n_waiting;
    enlist(a, k);
}

void admission_enter(admission *a, ticket *k, const tenant *t)
{
    account *own = idmap_get(&a->accounts, t->id);
    if (!own) {
        own = xcalloc(1, sizeof *own);
        own->id = t->id;
        TAILQ_INIT(&own->asking);
        idmap_put(&a->accounts, t->id, own);
    }
    own->limit = t->max_requests;
    *k = (ticket){.owner = k->owner, .account = own, .serial = a->n_entered++};
    hold(a, own, 1);
}

void admission_leave(admission *a, ticket *k)
{
    set_choices(a, k, 0, 0);
    hold(a, k->account, -1);
    if (!k->account->n_held)
        free(idmap_remove(&a->accounts, k->account->id));
    k->account = NULL;
}

void admission_ask(admission *a, ticket *k, int n_choices, int64_t priority)
{
    k->priority = priority;
    set_choices(a, k, 0, n_choices);
}

void admission_end_choice(admission *a, ticket *k)
{
    set_choices(a, k, k->n_running - 1, k->n_waiting);
}

static ticket *neediest(const admission *a)
{
    const account *best = NULL;
    for (const account *each = TAILQ_FIRST(&a->asking); each; each = TAILQ_NEXT(each, entry))
        if (is_under(each->n_held, each->limit) && (!best || each->n_held < best->n_held))
            best = each;
    return best && router_has_room(a, best->n_held) ? TAILQ_FIRST(&best->asking) : NULL;
}

ticket *admission_next(admission *a)
{
    ticket *k = TAILQ_EMPTY(&a->idle) ? neediest(a) : TAILQ_FIRST(&a->idle);
    if (k)
        set_choices(a, k, k->n_running + 1, k->n_waiting - 1);
    return k;
}
