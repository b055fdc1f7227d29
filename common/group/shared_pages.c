#include "group/shared_pages.h"

#include <pthread.h>

#include "base/macros.h"

enum { BATCH_BYTES = 16 << 20, MAX_BATCH_PAGES = 64 };

typedef struct {
    enum { ORDER_STOP, ORDER_GATHER, ORDER_SCATTER } kind;
    int n_pages;
    int32_t pages[MAX_BATCH_PAGES];
} page_order;

struct shared_pages {
    ranks *ranks;
    backend *backend;
    page_store store;
    row_split split;
    int batch_pages;
    size_t share_bytes; /* of a whole batch in one rank */
    char *shares;       /* on the device; the leader has room for each shard's */
    pthread_t server;
    pthread_mutex_t lock; /* a draining decode worker has two transfers */
};

static size_t page_bytes(const page_store *store)
{
    return store->n_layers * store->layer_page_bytes;
}

static int shard_of(const shared_pages *s, int rank)
{
    return rank * s->split.n_shards / ranks_count(s->ranks);
}

static void check(const shared_pages *s, bool ok, const error *err)
{
    if (!ok)
        ranks_fail(s->ranks, err);
}

static void await_stream(const shared_pages *s)
{
    backend_stream *stream = ranks_stream(s->ranks, RANK_PAGES);
    error err;
    check(s, !stream || s->backend->stream_wait(s->backend, stream, &err), &err);
}

/* Shares go from the leader to all the others, or come to it from the first rank of each other shard. */
static void exchange_shares(const shared_pages *s, const page_order *order)
{
    rank_bytes down[RANK_LIMIT] = {0}, up[RANK_LIMIT] = {0};
    size_t bytes = order->n_pages * page_bytes(&s->store);
    int own = ranks_own(s->ranks);
    bool scatters = order->kind == ORDER_SCATTER;
    for (int rank = 1; rank < ranks_count(s->ranks); rank++) {
        if (!scatters && shard_of(s, rank) == shard_of(s, rank - 1))
            continue;
        if (own == 0)
            down[rank] = (rank_bytes){s->shares + shard_of(s, rank) * s->share_bytes, bytes};
        else if (own == rank)
            up[0] = (rank_bytes){s->shares, bytes};
    }
    ranks_exchange(s->ranks, RANK_PAGES, scatters ? down : up, scatters ? up : down);
    await_stream(s);
}

/* Every rank's part of an order. The leader's own share is the first. */
static void obey(const shared_pages *s, const page_order *order)
{
    backend *b = s->backend;
    page_copy_op op = {s->store, order->pages, order->n_pages, s->shares};
    error err;
    if (order->kind == ORDER_GATHER)
        check(s, b->pages_gather(b, &op, &(uint64_t){0}, &err), &err);
    exchange_shares(s, order);
    if (order->kind == ORDER_SCATTER)
        check(s, b->pages_scatter(b, &op, &err), &err);
    ranks_report(s->ranks, RANK_PAGES);
}

static void *serve(void *argument)
{
    const shared_pages *s = argument;
    s->backend->attach_thread(s->backend);
    for (page_order order;;) {
        ranks_tell(s->ranks, RANK_PAGES, &order, sizeof order);
        if (order.kind == ORDER_STOP)
            return NULL;
        CHECK(order.n_pages <= s->batch_pages);
        obey(s, &order);
    }
}

/* Between whole rows and the shares. */
static void copy_parts(const shared_pages *s, char *whole, int n_pages, bool scatters)
{
    const row_split *split = &s->split;
    size_t n_rows = n_pages * page_bytes(&s->store) / split->own_bytes;
    for (int shard = 0; shard < split->n_shards; shard++) {
        for (int i = 0; i < split->n_parts; i++) {
            size_t bytes = split->parts[i].bytes;
            char *own = s->shares + shard * s->share_bytes + split->parts[i].own_at;
            char *run = whole + split->parts[i].whole_at + shard * bytes;
            copy_columns_op in = {run, own, split->whole_bytes, split->own_bytes, bytes, n_rows},
                            out = {own, run, split->own_bytes, split->whole_bytes, bytes, n_rows};
            s->backend->copy_columns(s->backend, ranks_stream(s->ranks, RANK_PAGES), scatters ? &in : &out);
        }
    }
    await_stream(s);
}

static void lead(shared_pages *s, const page_copy_op *op, bool scatters)
{
    pthread_mutex_lock(&s->lock);
    ranks_take_turn(s->ranks);
    for (int first = 0; first < op->n_pages; first += s->batch_pages) {
        page_order order = {
            scatters ? ORDER_SCATTER : ORDER_GATHER, MIN(s->batch_pages, op->n_pages - first), {0}};
        char *whole = (char *)op->staging + first * page_bytes(&op->store);
        memcpy(order.pages, op->pages + first, order.n_pages * sizeof *order.pages);
        ranks_tell(s->ranks, RANK_PAGES, &order, sizeof order);
        if (scatters)
            copy_parts(s, whole, order.n_pages, true);
        obey(s, &order);
        if (!scatters)
            copy_parts(s, whole, order.n_pages, false);
    }
    ranks_end_turn(s->ranks);
    pthread_mutex_unlock(&s->lock);
}

static bool gather(void *context, const page_copy_op *op, uint64_t *checksum, error *err)
{
    shared_pages *s = context;
    backend *b = s->backend;
    if (s->split.n_shards == 1)
        return b->pages_gather(b, op, checksum, err);
    lead(s, op, false);
    return b->checksum(b, op->staging, op->n_pages * page_bytes(&op->store), checksum, err);
}

static bool scatter(void *context, const page_copy_op *op, error *err)
{
    (void)err;
    lead(context, op, true);
    return true;
}

page_mover shared_pages_mover(shared_pages *s)
{
    return (page_mover){s, gather, scatter};
}

shared_pages *shared_pages_open(ranks *r, backend *b, const page_store *store, const row_split *split,
                                error *err)
{
    int piece = (int)store->layer_page_bytes;
    shared_pages *s = xmalloc(sizeof *s);
    *s = (shared_pages){r, b, *store,
                        split->n_parts ? *split : (row_split){1, 1, piece, piece, {{0, 0, piece}}},
                        .lock = PTHREAD_MUTEX_INITIALIZER};
    s->batch_pages =
        (int)MAX(1, MIN((size_t)MAX_BATCH_PAGES, BATCH_BYTES / (page_bytes(store) * s->split.n_shards)));
    s->share_bytes = s->batch_pages * page_bytes(store);
    s->shares = b->alloc(b, s->share_bytes * (ranks_own(r) ? 1 : s->split.n_shards));
    if ((s->shares || FAIL(err, "too little memory on %s to pass pages between ranks", b->name)) &&
        (!ranks_own(r) || !pthread_create(&s->server, NULL, serve, s) || FAIL(err, "cannot start a thread")))
        return s;
    b->release(b, s->shares);
    free(s);
    return NULL;
}

void shared_pages_close(shared_pages *s)
{
    if (!s)
        return;
    if (ranks_own(s->ranks))
        pthread_join(s->server, NULL);
    else
        ranks_tell(s->ranks, RANK_PAGES, &(page_order){ORDER_STOP, 0, {0}}, sizeof(page_order));
    s->backend->release(s->backend, s->shares);
    free(s);
}
