#include "base/macros.h"
#include "kv/private_key.h"
#include "kv/tiers_state.h"

enum {
    GROWTHS_AHEAD = 256,
    WRITE_PATIENCE_MS = 5000,
    READ_TICK_MS = 10,      /* how soon a late read is noticed, and thus the least time that one is given */
    GUESSED_ANSWER_MS = 50, /* until the disk's rate is measured */
    RATE_LIFE_MS = 60000,   /* A disk that was too slow to use gets another chance. */
    MAX_WRITES = 512,
    MAX_TOUCHES = 1 << 14,
};

/* A page that stays in use has its file touched once in an epoch. That is a small part of the disk's
 * turnover, and a time too, since other models may be filling it. */
enum { EPOCHS_IN_TURNOVER = 16, EPOCH_MS = 60000 };

static size_t queue_length(const key_queue *q)
{
    return q->keys.count - q->n_taken;
}

static void queue_push(const tiers *t, key_queue *q, const digest *key)
{
    if (queue_length(q) < 2 * (size_t)page_pool_counts(t->pool).total + (size_t)t->setup.n_host_pages)
        vec_push(&q->keys, *key);
}

/* Offers keys in order until `start` refuses one. */
static void queue_drain(tiers *t, key_queue *q, bool (*start)(tiers *t, const digest *key))
{
    while (queue_length(q) && start(t, &q->keys.items[q->n_taken]))
        q->n_taken++;
    if (q->n_taken && q->n_taken >= queue_length(q)) {
        memmove(q->keys.items, q->keys.items + q->n_taken, queue_length(q) * sizeof(digest));
        q->keys.count -= q->n_taken;
        q->n_taken = 0;
    }
}

tiers *tiers_create(const tiers_setup *setup)
{
    CHECK(setup->n_host_pages || !setup->n_disk_pages);
    tiers *t = xmalloc(sizeof *t);
    *t = (tiers){.setup = *setup,
                 .pool = setup->pool,
                 .host = page_pool_create_tier(TIER_HOST, setup->n_host_pages),
                 .disk = page_pool_create_tier(TIER_DISK, setup->n_disk_pages),
                 .news.epoch = setup->n_disk_pages > 0,
                 .writes_through = setup->n_host_pages / 2 >= page_pool_counts(setup->pool).total};
    for (lane *l = t->lanes; l < t->lanes + N_LANES; l++)
        TAILQ_INIT(&l->jobs);
    TAILQ_INIT(&t->unread);
    TAILQ_INIT(&t->reading);
    TAILQ_INIT(&t->landing);
    if (setup->n_host_pages)
        page_pool_report(t->pool, &t->news);
    return t;
}

void tiers_free(tiers *t)
{
    if (!t)
        return;
    for (tier_lane which = 0; which < N_LANES; which++)
        while (!TAILQ_EMPTY(&t->lanes[which].jobs))
            free(tiers_take_job(t, which));
    fetch_free_arrivals(t);
    page_pool_report(t->pool, NULL);
    page_pool_free(t->host);
    page_pool_free(t->disk);
    vec_free(&t->news.published);
    vec_free(&t->news.withdrawn);
    vec_free(&t->news.reused);
    vec_free(&t->unsaved.keys);
    vec_free(&t->unwritten.keys);
    idmap_free(&t->filling);
    idmap_free(&t->writing);
    free(t);
}

static job *job_for(const idmap *jobs, const digest *key)
{
    return idmap_get(jobs, page_key_short(key));
}

/* Makes it the last to be evicted. */
static bool touch(page_pool *index, const digest *key)
{
    int32_t slot = page_pool_find(index, key);
    if (slot != NO_PAGE)
        page_pool_release(index, slot);
    return slot != NO_PAGE;
}

static bool may_grow(const tiers *t)
{
    return page_pool_counts(t->host).total < t->setup.n_host_pages && t->now_ms >= t->next_growth_ms;
}

/* A worker that saves nothing takes one piece. From its first page on it stays well ahead, since taking
 * memory is hardly quicker than prefill. */
static void grow(tiers *t)
{
    page_counts host = page_pool_counts(t->host);
    int64_t piece = t->setup.n_growth_pages, n_ordered = host.total + t->n_jobs[ORDER_GROW] * piece;
    int64_t n_needed = host.total - host.free + (int64_t)queue_length(&t->unsaved) +
                       (int64_t)MIN(queue_length(&t->unwritten), MAX_WRITES) + t->n_unread;
    int64_t n_wanted = n_needed ? n_needed + MIN(GROWTHS_AHEAD * piece, page_pool_counts(t->pool).total) : 1;
    for (; may_grow(t) && n_ordered < MIN(n_wanted, t->setup.n_host_pages); n_ordered += piece)
        tiers_add_job(t, ORDER_GROW,
                      (order_item){.slot = (int32_t)MIN(n_ordered + piece, t->setup.n_host_pages)});
}

/* While there is memory still to come, only a page that the disk has too makes way, and only for one that
 * passes through. */
int32_t tiers_take_slot(tiers *t, bool is_passing)
{
    if (!page_pool_counts(t->host).free && may_grow(t)) {
        const digest *oldest = is_passing ? page_pool_oldest(t->host) : NULL;
        if (!oldest || !page_pool_has(t->disk, oldest))
            return NO_PAGE;
    }
    int32_t slot;
    return page_pool_take(t->host, 1, &slot) ? slot : NO_PAGE;
}

void tiers_release_slot(tiers *t, int32_t slot, bool is_wanted)
{
    (is_wanted || t->writes_through ? page_pool_release : page_pool_release_unwanted)(t->host, slot);
}

/* The pool has the key, and host memory does not. NULL if it must wait. */
static job *add_save(tiers *t, const digest *key, bool is_passing)
{
    int32_t page = page_pool_pin(t->pool, key);
    if (page == NO_PAGE)
        return NULL;
    int32_t slot = tiers_take_slot(t, is_passing);
    if (slot == NO_PAGE) {
        page_pool_unpin(t->pool, page);
        return NULL;
    }
    job *save = tiers_add_job(t, ORDER_SAVE, (order_item){.key = *key, .slot = slot, .page = page});
    idmap_put(&t->filling, page_key_short(key), save);
    return save;
}

static bool start_save(tiers *t, const digest *key)
{
    job *save = job_for(&t->filling, key);
    if (!save && (touch(t->host, key) || !page_pool_has(t->pool, key)))
        return true;
    if (!save && !(save = add_save(t, key, false)))
        return false;
    save->is_wanted = true;
    return true;
}

void tiers_add_write(tiers *t, const digest *key)
{
    int32_t slot = job_for(&t->writing, key) ? NO_PAGE : page_pool_pin(t->host, key);
    if (slot != NO_PAGE)
        idmap_put(&t->writing, page_key_short(key),
                  tiers_add_job(t, ORDER_WRITE, (order_item){.key = *key, .slot = slot}));
}

/* A disk that is slow or hung keeps only a few slots of host memory, and no page of the pool. */
static bool start_write(tiers *t, const digest *key)
{
    if (page_pool_has(t->disk, key))
        return true;
    if (t->n_jobs[ORDER_WRITE] + t->n_saves_for_disk >= MIN(CEIL_DIV(t->setup.n_host_pages, 4), MAX_WRITES))
        return false;
    job *save = job_for(&t->filling, key);
    if (!save && (page_pool_has(t->host, key) || !page_pool_has(t->pool, key))) {
        tiers_add_write(t, key);
        return true;
    }
    if (!save && !(save = add_save(t, key, true)))
        return false;
    t->n_saves_for_disk += !save->is_for_disk;
    save->is_for_disk = true;
    return true;
}

static void make_void(idmap *jobs, const digest *key)
{
    job *voided = idmap_remove(jobs, page_key_short(key));
    if (voided)
        voided->is_void = true;
}

void tiers_erase(tiers *t, const digest *key)
{
    if (page_pool_has(t->disk, key) || job_for(&t->writing, key))
        tiers_add_job(t, ORDER_ERASE, (order_item){.key = *key});
    make_void(&t->writing, key);
    page_pool_withdraw(t->disk, key);
}

static void withdraw(tiers *t, const digest *key)
{
    tiers_erase(t, key);
    make_void(&t->filling, key);
    page_pool_withdraw(t->host, key);
    fetch_on_withdrawn(t, key);
}

static bool belongs_on_disk(const tiers *t, const digest *key)
{
    return t->setup.n_disk_pages && !key_is_private(key);
}

static void keep_on_disk(tiers *t, const digest *key, bool touches_file)
{
    if (!belongs_on_disk(t, key))
        return;
    if (!touch(t->disk, key))
        queue_push(t, &t->unwritten, key);
    else if (touches_file && t->n_jobs[ORDER_TOUCH] < MAX_TOUCHES)
        tiers_add_job(t, ORDER_TOUCH, (order_item){.key = *key});
}

static void advance_epoch(tiers *t)
{
    if (!t->setup.n_disk_pages ||
        (t->n_added_in_epoch * EPOCHS_IN_TURNOVER <= t->setup.n_disk_pages && t->now_ms < t->epoch_end_ms))
        return;
    t->news.epoch++;
    t->n_added_in_epoch = 0;
    t->epoch_end_ms = t->now_ms + EPOCH_MS;
}

void tiers_read_news(tiers *t)
{
    for (size_t i = 0; i < t->news.withdrawn.count; i++)
        withdraw(t, &t->news.withdrawn.items[i]);
    const digest_vec *published = &t->news.published;
    /* Last first, as the pool will evict them. A disk that falls behind had better have a prompt's head. */
    for (size_t i = published->count; t->writes_through && i-- > 0;)
        if (!page_pool_has(t->host, &published->items[i]))
            queue_push(t, &t->unsaved, &published->items[i]);
    for (size_t i = 0; i < published->count; i++)
        if (belongs_on_disk(t, &published->items[i]) && !page_pool_has(t->disk, &published->items[i]))
            queue_push(t, &t->unwritten, &published->items[i]);
    for (size_t i = 0; i < t->news.reused.count; i++)
        keep_on_disk(t, &t->news.reused.items[i], true);
    t->news.withdrawn.count = t->news.published.count = t->news.reused.count = 0;
}

/* They come in the pool's order of eviction, so the lower tiers also lose a prompt's tail before its head. */
static void note_cold_pages(tiers *t)
{
    bool is_first;
    for (const digest *key; (key = page_pool_next_cold(t->pool, t->setup.n_host_pages / 2, &is_first));) {
        if (!touch(t->host, key))
            queue_push(t, &t->unsaved, key);
        keep_on_disk(t, key, is_first);
    }
}

static int64_t silence_ms(const tiers *t, tier_lane which)
{
    return t->lanes[which].is_timed ? t->now_ms - t->lanes[which].since_ms : 0;
}

/* Lane by lane, since one file may hang while others are read. */
static int64_t read_silence_ms(const tiers *t)
{
    int64_t longest_ms = 0;
    for (tier_lane which = LANE_READ; which < N_LANES; which++)
        longest_ms = MAX(longest_ms, silence_ms(t, which));
    return longest_ms;
}

/* Twice what a whole order takes. */
int tiers_disk_answer_ms(const tiers *t)
{
    double order_ms = tiers_report(t, TIER_DISK).page_ms * N_READ_LANES * t->setup.n_disk_copy_pages;
    return order_ms > 0 ? (int)MAX(READ_TICK_MS, MIN(2 * order_ms, DISK_PATIENCE_MS)) : GUESSED_ANSWER_MS;
}

bool tiers_disk_is_late(const tiers *t)
{
    return read_silence_ms(t) > tiers_disk_answer_ms(t);
}

bool tiers_disk_delivers(const tiers *t)
{
    return t->reports[TIER_DISK].n_loaded && t->now_ms - t->measured_ms <= tiers_disk_answer_ms(t) &&
           !tiers_disk_is_late(t);
}

static void watch_disk(tiers *t)
{
    for (lane *l = t->lanes + LANE_WRITE; l < t->lanes + N_LANES; l++) {
        if (!l->is_timed)
            l->since_ms = t->now_ms;
        l->is_timed = !TAILQ_EMPTY(&l->jobs);
    }
    if (t->has_read)
        t->measured_ms = t->now_ms;
    t->has_read = false;
    bool is_hung = read_silence_ms(t) > DISK_PATIENCE_MS || silence_ms(t, LANE_WRITE) > WRITE_PATIENCE_MS;
    t->reports[TIER_DISK].n_failures += is_hung && !t->disk_is_hung;
    /* The reads that a hang held up say nothing of the rate. */
    if ((t->disk_is_hung && !is_hung) || t->now_ms - t->measured_ms > RATE_LIFE_MS)
        t->reports[TIER_DISK].page_ms = 0;
    t->disk_is_hung = is_hung;
    if (is_hung)
        fetch_give_up_disk(t);
}

void tiers_tend(tiers *t, int64_t now_ms)
{
    if (!t->setup.n_host_pages)
        return;
    t->now_ms = now_ms;
    watch_disk(t);
    advance_epoch(t);
    tiers_read_news(t);
    note_cold_pages(t);
    queue_drain(t, &t->unsaved, start_save);
    queue_drain(t, &t->unwritten, start_write);
    tiers_start_reads(t);
}

void tiers_keep(tiers *t, const digest_vec *keys)
{
    tiers_read_news(t);
    for (size_t i = keys->count; i-- > 0;)
        if (!start_save(t, &keys->items[i]))
            queue_push(t, &t->unsaved, &keys->items[i]);
    tiers_start_reads(t);
}

void tiers_start_reads(tiers *t)
{
    fetch_start_reads(t);
    grow(t);
    if (!tiers_are_busy(t))
        fetch_give_up_disk(t); /* No slot will ever come. */
    tiers_send_orders(t);
}

bool tiers_are_busy(const tiers *t)
{
    for (const lane *l = t->lanes; l < t->lanes + N_LANES; l++)
        if (!TAILQ_EMPTY(&l->jobs))
            return true;
    return false;
}

int tiers_tick_ms(const tiers *t)
{
    return TAILQ_EMPTY(&t->unread) && TAILQ_EMPTY(&t->reading) ? TIERS_TICK_MS : READ_TICK_MS;
}

bool tiers_use_pool(const tiers *t)
{
    return t->arriving.count || t->n_jobs[ORDER_SAVE];
}

bool tiers_are_writing(const tiers *t)
{
    return !t->disk_is_hung && (!TAILQ_EMPTY(&t->lanes[LANE_WRITE].jobs) || t->n_saves_for_disk ||
                                (queue_length(&t->unwritten) && tiers_are_busy(t)));
}

void tiers_flush(tiers *t)
{
    for (lane *l = t->lanes; l < t->lanes + N_LANES; l++)
        for (job *j = TAILQ_FIRST(&l->jobs); j; j = TAILQ_NEXT(j, in_lane))
            j->is_void = true;
    idmap_free(&t->filling);
    idmap_free(&t->writing);
    fetch_on_flush(t);
    page_pool_clear(t->pool);
    page_pool_clear(t->host);
    page_pool_clear(t->disk);
    if (t->setup.n_disk_pages)
        tiers_add_job(t, ORDER_CLEAR, (order_item){0});
    tiers_send_orders(t);
}

cache_tier tiers_locate(const tiers *t, const digest *key)
{
    if (page_pool_has(t->pool, key))
        return TIER_POOL;
    if (page_pool_has(t->host, key))
        return TIER_HOST;
    cache_tier source = fetch_locate(t, key);
    return source == N_TIERS && !t->disk_is_hung && page_pool_has(t->disk, key) ? TIER_DISK : source;
}

int tiers_count_from(const tiers *t, const digest_vec *keys, cache_tier nearest)
{
    int count = 0;
    for (size_t i = 0; i < keys->count; i++)
        count += tiers_locate(t, &keys->items[i]) >= nearest;
    return count;
}

tier_report tiers_report(const tiers *t, cache_tier tier)
{
    tier_report report = t->reports[tier];
    page_counts counts = page_pool_counts(tier == TIER_HOST ? t->host : t->disk);
    report.n_pages = counts.total - counts.free;
    report.n_most = tier == TIER_HOST ? t->setup.n_host_pages : t->setup.n_disk_pages;
    report.is_hung = tier == TIER_DISK && t->disk_is_hung;
    return report;
}

void tiers_record(tiers *t, short_key_vec *events)
{
    page_pool_record(t->host, events);
    page_pool_record(t->disk, events);
}

void tiers_list(const tiers *t, short_key_vec *keys)
{
    page_pool_list(t->host, keys);
    page_pool_list(t->disk, keys);
}
