/* A worker that runs the scheduler that ships. Only the model and the transport are replaced, by the time
 * that they would take. */
#include "base/macros.h"
#include "base/random.h"
#include "deploy/baton/sim/node.h"
#include "engine/prefixes.h"

/* A step that draws first tokens runs only the head. */
static const double HEAD_SHARE = 0.1;

typedef struct role_node role_node;

struct role_node {
    node node;
    role *role;
    role_node *next_owner; /* of its group, in a ring */
    step step;
    enum { AT_REST, HAS_PLANNED, STEPPING } phase;
    bool group_is_stepping;
    step_timing timing;
    uint64_t n_steps, random;

    VEC(transfer_event) ended; /* and not yet given to the role */
    idmap expected;            /* the transfers that it is to receive */
    idmap receivers;           /* of the transfers that it is sending */
    double link_free_ms;       /* it sends one message at a time */
    uint64_t n_pages_sent;
};

typedef struct {
    role_node *sender, *receiver;
    transfer_event event;
} shipment;

static void work(node *n);

static void expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    (void)pages, (void)n_pages, (void)n_sliding;
    idmap_put(&((role_node *)t)->expected, id, t);
}

static void wake(void *context)
{
    work(context);
}

/* Only a borrower does. */
static void cancel(owner_transfer *t, uint64_t id)
{
    role_node *self = (role_node *)t;
    if (!idmap_remove(&self->expected, id))
        return;
    vec_push(&self->ended, (transfer_event){.id = id, .outcome = TRANSFER_CANCELLED});
    agenda_add(&self->node.world->agenda, 0, wake, self);
}

static void begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address, size_t address_length)
{
    (void)address, (void)address_length;
    role_node *self = (role_node *)t;
    idmap_put(&self->receivers, id, self->node.world->nodes.items[peer - 1]);
}

static void send_pages(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    (void)id, (void)pages;
    role_node *self = (role_node *)t;
    sim_world *w = self->node.world;
    self->link_free_ms = MAX(self->link_free_ms, w->agenda.now_ms) + n_pages * w->settings->page_ms;
    self->n_pages_sent += n_pages;
    w->result.n_transferred_pages += n_pages;
}

static void arrive(void *context)
{
    shipment *s = context;
    vec_push(&s->sender->ended, (transfer_event){.id = s->event.id, .outcome = TRANSFER_DONE});
    if (idmap_remove(&s->receiver->expected, s->event.id))
        vec_push(&s->receiver->ended, s->event);
    else
        free(s->event.record);
    work(&s->sender->node);
    work(&s->receiver->node);
    free(s);
}

static void send_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                      const void *record, size_t record_bytes)
{
    (void)n_sliding;
    role_node *self = (role_node *)t;
    send_pages(t, id, pages, n_pages);
    shipment *s = xmalloc(sizeof *s);
    *s = (shipment){self,
                    idmap_remove(&self->receivers, id),
                    {.id = id,
                     .outcome = TRANSFER_DONE,
                     .record = xmemdup(record, record_bytes),
                     .record_bytes = record_bytes}};
    agenda_add(&self->node.world->agenda, self->link_free_ms, arrive, s);
}

static int64_t count_shared_keys(const step *s)
{
    int count = (int)s->groups.count;
    reply_pages *replies = xcalloc(count, sizeof *replies);
    shared_member *members = xcalloc(count, sizeof *members);
    shared_run *runs = xcalloc(count, sizeof *runs);
    for (int i = 0; i < count; i++)
        replies[i] = (reply_pages){.pages = s->pages.items + s->groups.items[i].seq.pages.first,
                                   .n_pages = s->groups.items[i].first_position / PAGE_TOKENS,
                                   .group = i};
    int64_t n_keys = prefixes_find(replies, count, members, runs, count);
    free(replies);
    free(members);
    free(runs);
    return n_keys;
}

static double step_time_ms(const sim_settings *settings, step *s)
{
    if (s->starting)
        return HEAD_SHARE * settings->step_ms;
    s->n_shared_keys = settings->sharing_ms > 0 ? count_shared_keys(s) : 0;
    double terms[N_STEP_TERMS];
    step_timing_terms(s, terms);
    return settings->step_ms + terms[TERM_TOKEN] * 1000 / settings->prefill_rate +
           terms[TERM_ATTENDED] * settings->attended_ms + terms[TERM_STREAM] * settings->stream_ms +
           terms[TERM_CONTEXT] * settings->context_ms +
           terms[TERM_SHARED] * (settings->context_ms - settings->sharing_ms);
}

/* The model always draws token 0, so a draft of 0 is accepted. */
static void draw(role_node *self, step_group *group)
{
    static const int32_t ZEROS[MAX_GROUP_ROWS];
    static token_scores scores[MAX_GROUP_ROWS];
    for (int row = 0; row < group->n_rows; row++)
        scores[row].finite = true;
    group->sampled = ZEROS;
    group->scores = scores;
    for (int i = 0; i < group->n_drafts; i++)
        group->drafts[i] = random_unit(random_next(&self->random)) > self->node.world->settings->acceptance;
}

static void commit_step(role_node *self)
{
    for (size_t i = 0; i < self->step.groups.count; i++)
        draw(self, &self->step.groups.items[i]);
    step_timing_observe(&self->timing, &self->step);
    self->role->type->commit(self->role, &self->step);
    cache_feed_flush(&self->node.feed);
    self->n_steps++;
    self->phase = AT_REST;
}

static role_node *next_in_group(const role_node *owner, const role_node *first)
{
    return owner->next_owner == first ? NULL : owner->next_owner;
}

static void end_step(void *context)
{
    role_node *first = context;
    CHECK(first->group_is_stepping);
    for (role_node *owner = first; owner; owner = next_in_group(owner, first)) {
        owner->group_is_stepping = false;
        if (owner->phase == STEPPING)
            commit_step(owner);
    }
    work(&first->node);
}

static void take_message(node *n, const Wire__ToWorker *message)
{
    role_on_message(((role_node *)n)->role, message, (int64_t)n->world->agenda.now_ms);
}

static void plan_step(role_node *self)
{
    node *n = &self->node;
    storage_model_deliver(&n->storage, n->tiers);
    node_read_mail(n, take_message);
    for (size_t i = 0; i < self->ended.count; i++) {
        role_on_transfer(self->role, &self->ended.items[i]);
        free(self->ended.items[i].record);
    }
    self->ended.count = 0;
    self->role->is_beside_streams = false;
    for (const role_node *other = self->next_owner; other != self; other = other->next_owner)
        self->role->is_beside_streams |= other->role->has_streams;
    step_clear(&self->step);
    self->role->type->plan(self->role, &self->step, (int64_t)n->world->agenda.now_ms);
    node_changed(n);
    self->phase = step_is_empty(&self->step) ? AT_REST : HAS_PLANNED;
}

/* One turn of a group's loops. What comes during a step waits for its end. A step takes as long as the
 * slowest owner's, and one that draws first tokens goes before the others. */
static void work(node *n)
{
    role_node *first = (role_node *)n;
    agenda *a = &n->world->agenda;
    if (first->group_is_stepping)
        return;
    bool any_planned = false, any_starting = false;
    for (role_node *owner = first; owner; owner = next_in_group(owner, first)) {
        if (owner->phase == AT_REST)
            plan_step(owner);
        any_planned |= owner->phase == HAS_PLANNED;
        any_starting |= owner->phase == HAS_PLANNED && owner->step.starting;
    }
    if (!any_planned)
        return;
    double slowest_ms = 0;
    for (role_node *owner = first; owner; owner = next_in_group(owner, first)) {
        owner->group_is_stepping = true;
        if (owner->phase != HAS_PLANNED || owner->step.starting != any_starting)
            continue;
        owner->phase = STEPPING;
        owner->step.elapsed_ms = step_time_ms(n->world->settings, &owner->step);
        owner->node.busy_ms += owner->step.elapsed_ms;
        slowest_ms = MAX(slowest_ms, owner->step.elapsed_ms);
    }
    agenda_add(a, a->now_ms + slowest_ms, end_step, first);
}

static void report(node *n, status_report *out)
{
    const role_node *self = (role_node *)n;
    worker_load load;
    worker_load_measure(&load, self->role);
    load.n_steps = self->n_steps;
    load.timing = self->timing;
    load.page_bytes = 1;
    load.transferred_bytes = self->n_pages_sent;
    load.transfer_us = (uint64_t)((double)self->n_pages_sent * n->world->settings->page_ms * 1000);
    worker_load_report(&load, &n->status, 0, out);
}

static void destroy(node *n)
{
    role_node *self = (role_node *)n;
    n->world->result.n_preemptions += (int64_t)self->role->n_preemptions;
    n->world->result.n_borrowed_pages += (int64_t)self->role->peers.totals.n_borrowed;
    self->role->type->free(self->role);
    step_free(&self->step);
    vec_free(&self->ended);
    idmap_free(&self->expected);
    idmap_free(&self->receivers);
}

static role_node *create_owner(sim_world *w, const role_type *type)
{
    static const node_type ROLE_NODE = {work, report, destroy};
    const sim_settings *settings = w->settings;
    role_node *self = xcalloc(1, sizeof *self);
    node *n = &self->node;
    node_open(n, &ROLE_NODE, w, type->wire_role);
    self->random = random_mix(n->id);
    self->role = type->create(&(role_setup){
        .io = {.links = n,
               .send = node_send,
               .transfers = (owner_transfer *)self,
               .expect = expect,
               .begin = begin,
               .send_pages = send_pages,
               .send_last = send_last,
               .cancel = cancel},
        .pool = n->pool,
        .tiers = n->tiers,
        .timing = &self->timing,
        .rules = node_rules(n),
        .limits = {.max_chunks = MIN(settings->chunk_tokens, 256),
                   .max_prompt_tokens = settings->chunk_tokens,
                   .max_groups = settings->max_batch,
                   .max_drawing_rows = settings->max_batch * (1 + settings->draft_tokens),
                   .max_replay_rows = settings->chunk_tokens / 4,
                   .max_context = (int)n->status.max_context,
                   .min_drafts = settings->draft_tokens,
                   .max_drafts = settings->draft_tokens},
    });
    self->next_owner = self;
    return self;
}

void role_group_create(sim_world *w, const role_type *type, int n_owners)
{
    role_node *first = create_owner(w, type);
    for (int i = 1; i < n_owners; i++) {
        role_node *owner = create_owner(w, type);
        owner->node.status.group = first->node.status.group = first->node.id;
        owner->node.status.group_size = first->node.status.group_size = n_owners;
        owner->next_owner = first->next_owner;
        first->next_owner = owner;
    }
}
