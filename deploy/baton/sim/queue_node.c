/* The plain queue model. A prefill worker's cache fills when a prompt arrives, and it computes the uncached
 * tokens at a fixed rate, in order of arrival. A prompt's hit is fetched from lower tiers and peers while it
 * queues, and it cannot start before that ends. The hand-off and decoding are free. */
#include "base/macros.h"
#include "deploy/baton/sim/node.h"

typedef struct job job;

typedef struct {
    node node;
    node *sink;
    VEC(job *) jobs; /* the first is being computed, or is next */
    double free_ms;  /* when it will have computed them all */
} queue_node;

struct job {
    queue_node *worker;
    uint64_t id;
    sequence seq; /* without pages */
    double start_ms, end_ms;
};

/* Where a prompt's pages may come from. */
typedef struct {
    const node *own;
    cache_tier farthest;
    const queue_node *lender; /* or NULL */
    digest_vec borrowed;
} sources;

static void free_nothing(node *n)
{
    (void)n;
}

static void reserve(node *sink, const Wire__ToWorker *asked)
{
    Wire__Reserved reserved = WIRE__RESERVED__INIT;
    reserved.id = asked->generate->id;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_RESERVED;
    message.reserved = &reserved;
    node_send(sink, 0, &message);
}

static void wake_sink(node *sink)
{
    node_read_mail(sink, reserve);
}

static void report_sink(node *sink, status_report *out)
{
    out->status = sink->status;
}

node *sink_node_create(sim_world *w)
{
    static const node_type SINK = {wake_sink, report_sink, free_nothing};
    node *sink = xmalloc(sizeof *sink);
    node_open(sink, &SINK, w, WIRE__ROLE__ROLE_DECODE);
    sink->status.prefix_cache = false;
    sink->status.max_context++; /* a prompt may fill a prefill worker's pool */
    return sink;
}

static void answer(node *sink, const job *done)
{
    Wire__Output output = WIRE__OUTPUT__INIT;
    output.id = done->id;
    output.tokens = &(int32_t){0};
    output.n_tokens = 1;
    output.cached_tokens = done->seq.n_cached;
    output.finish = WIRE__FINISH__FINISH_LENGTH;
    Wire__Outputs outputs = WIRE__OUTPUTS__INIT;
    outputs.outputs = (Wire__Output *[]){&output};
    outputs.n_outputs = 1;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_OUTPUTS;
    message.outputs = &outputs;
    node_send(sink, 0, &message);
}

static void finish(void *context)
{
    job *done = context;
    queue_node *q = done->worker;
    CHECK(q->jobs.items[0] == done);
    vec_remove(&q->jobs, 0);
    answer(q->sink, done);
    sequence_destroy(&done->seq, q->node.pool);
    free(done);
}

static void settle_tiers(node *n)
{
    do
        tiers_tend(n->tiers, (int64_t)n->world->agenda.now_ms);
    while (storage_model_deliver(&n->storage, n->tiers));
}

static bool is_in_reach(const void *place, const digest *key)
{
    const sources *s = place;
    return tiers_locate(s->own->tiers, key) <= s->farthest ||
           (s->lender && tiers_locate(s->lender->node.tiers, key) <= TIER_HOST);
}

static void borrow(void *context, const digest *keys, const int32_t *pages, int count)
{
    (void)pages;
    vec_append(&((sources *)context)->borrowed, keys, count);
}

/* The lender's cache has a page from its prompt's arrival on, but cannot send it that early. */
static double computed_ms(const queue_node *lender, const digest *key, int index)
{
    for (size_t i = 0; i < lender->jobs.count; i++) {
        const job *j = lender->jobs.items[i];
        if (index >= j->seq.n_cached / PAGE_TOKENS && index < j->seq.n_keys &&
            digest_equal(&j->seq.keys[index], key))
            return j->end_ms;
    }
    return 0;
}

/* When these pages would be in its pool. Each source works beside the others. */
static double fetched_ms(const sources *s, const digest_vec *keys)
{
    const sim_settings *settings = s->own->world->settings;
    double now_ms = s->own->world->agenda.now_ms, host_ms = 0, disk_ms = 0, peer_ms = 0,
           lent_from_ms = now_ms;
    for (size_t i = 0; i < keys->count; i++) {
        const digest *key = &keys->items[i];
        cache_tier tier = tiers_locate(s->own->tiers, key);
        if (tier > s->farthest) {
            bool is_pooled = tiers_locate(s->lender->node.tiers, key) == TIER_POOL;
            peer_ms += settings->page_ms + (is_pooled ? 0 : settings->host_page_ms);
            lent_from_ms = MAX(lent_from_ms, computed_ms(s->lender, key, (int)i));
        } else {
            host_ms += tier >= TIER_HOST ? settings->host_page_ms : 0;
            disk_ms += tier == TIER_DISK ? settings->disk_page_ms : 0;
        }
    }
    return MAX(now_ms + MAX(host_ms, disk_ms), lent_from_ms + peer_ms);
}

/* A worker learns that its disk is slow from a hedged read, and routers from the worker. */
static void measure_disk(node *n, const sequence *seq)
{
    for (int i = 0; i < seq->n_keys && !(tiers_report(n->tiers, TIER_DISK).page_ms > 0); i++) {
        if (tiers_locate(n->tiers, &seq->keys[i]) == TIER_DISK) {
            fetch_read_ahead(n->tiers, &(digest_vec){.items = &seq->keys[i], .count = 1});
            settle_tiers(n);
        }
    }
}

/* Brings the prompt's hit into the pool, and returns when that would end. */
static double fetch_hit(node *n, const sequence *seq, const Wire__Offer *offer)
{
    sim_world *w = n->world;
    bool disk_is_quicker = w->settings->disk_page_ms < PAGE_TOKENS * 1000 / w->settings->prefill_rate;
    sources s = {.own = n,
                 .farthest = disk_is_quicker && !offer ? TIER_DISK : TIER_HOST,
                 .lender = offer ? (queue_node *)w->nodes.items[offer->lender - 1] : NULL};
    digest_vec keys = {0};
    settle_tiers(n); /* They learn the time. */
    if (!disk_is_quicker)
        measure_disk(n, seq);
    sequence_list_hit(seq, n->pool, (key_finder){.has = is_in_reach, .place = &s}, &keys);
    double end_ms = fetched_ms(&s, &keys);
    fetch *f = fetch_begin(n->tiers, &keys, s.farthest, &(fetch_peer){.context = &s, .bring = borrow});
    for (size_t i = 0; i < s.borrowed.count; i++)
        fetch_on_arrival(n->tiers, &s.borrowed.items[i], true);
    settle_tiers(n);
    fetch_end(f);
    w->result.n_borrowed_pages += (int64_t)s.borrowed.count;
    vec_free(&s.borrowed);
    vec_free(&keys);
    return end_ms;
}

/* Leaves all the prompt's pages cached. */
static void pass_through_cache(node *n, sequence *seq)
{
    CHECK(sequence_admit(seq, n->pool, 0));
    sequence_advance(seq, n->pool, seq->n_prompt);
    sequence_evict(seq, n->pool);
    settle_tiers(n);
}

static void enqueue(node *n, const Wire__ToWorker *message)
{
    queue_node *q = (queue_node *)n;
    const Wire__Prefill *asked = message->prefill;
    sequence_rules rules = node_rules(n);
    job *added = xmalloc(sizeof *added);
    *added = (job){.worker = q, .id = asked->id};
    CHECK(sequence_init(&added->seq, &rules, asked->prompt, asked->n_prompt, asked->key_root.data,
                        asked->key_root.len, &(error){0}));
    double ready_ms = fetch_hit(n, &added->seq, asked->offer);
    pass_through_cache(n, &added->seq);
    double work_ms = (added->seq.n_prompt - added->seq.n_cached) * 1000.0 / n->world->settings->prefill_rate;
    added->start_ms = MAX(q->free_ms, ready_ms);
    added->end_ms = q->free_ms = added->start_ms + work_ms;
    n->busy_ms += work_ms;
    vec_push(&q->jobs, added);
    agenda_add(&n->world->agenda, added->end_ms, finish, added);
    node_changed(n);
}

static void wake_queue(node *n)
{
    node_read_mail(n, enqueue);
}

static void report_queue(node *n, status_report *out)
{
    const queue_node *q = (queue_node *)n;
    const sim_settings *settings = n->world->settings;
    double token_ms = 1000 / settings->prefill_rate;
    worker_load load = {.host_cache = tiers_report(n->tiers, TIER_HOST),
                        .disk_cache = tiers_report(n->tiers, TIER_DISK)};
    if (q->jobs.count) {
        load.links[0].done.tokens =
            (int64_t)(MAX(0, n->world->agenda.now_ms - q->jobs.items[0]->start_ms) / token_ms);
        node_changed(n);
    }
    worker_load_report(&load, &n->status, 0, out);
    out->rates.token_ms = (float)token_ms;
    out->rates.page_ms = (float)settings->page_ms;
}

static void free_queue(node *n)
{
    vec_free(&((queue_node *)n)->jobs);
}

void queue_node_create(sim_world *w, node *sink)
{
    static const node_type QUEUE = {wake_queue, report_queue, free_queue};
    queue_node *q = xcalloc(1, sizeof *q);
    node_open(&q->node, &QUEUE, w, WIRE__ROLE__ROLE_PREFILL);
    q->sink = sink;
}
