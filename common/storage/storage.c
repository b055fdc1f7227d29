#include "storage/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "storage/disk_cache.h"
#include "storage/disk_watcher.h"
#include "storage/host_slots.h"

enum {
    GROWTH_BYTES = 32 << 20, /* Pinning so many fits in the shortest step. */
    COPY_BYTES = 32 << 20,   /* A step's own small copies may wait behind so many. */
    DISK_COPY_BYTES = 4 << 20,
    CHANGES_AT_ONCE = 8192,
    COMPLAINT_INTERVAL_MS = 60000,
    OPEN_PATIENCE_S = 5,
    CLOSE_PATIENCE_S = 1, /* With its last writes, a worker then ends before `baton up` kills it. */
};

_Static_assert((int)SLOT_ALIGN == (int)PAGE_FILE_BLOCK, "files are read into slots");

/* An errand gives the least of the ranks' numbers, which is thus the fewest items done, and then the longest
 * time. */
static const int64_t TIME_RANGE_US = INT64_C(1) << 40;

typedef struct {
    storage *storage;
    errands *errands;
    int64_t next_complaint_ms;
} lane;

/* All that the thread which opens the disk touches, since it may be left behind. */
typedef struct {
    disk_cache_config config;
    disk_cache *disk;
    error failure;
} opening;

struct storage {
    storage_config config;
    host_slots *host;
    opening opening;
    bool is_stuck_opening;
    disk_cache *disk;
    disk_watcher *watcher;
    int n_disk_pages;
    bool was_hung;
    mailbox *changes; /* the leader's */
    lane lanes[N_LANES];
    int n_lanes, epoll_fd;
    atomic_bool is_closing; /* Orders that are left are dropped, but for a flush. */
};

static bool is_keeper(const storage *s)
{
    return s->config.keeper == ranks_own(courier_ranks(s->config.courier));
}

static bool carry_out_item(const storage *s, order_kind kind, const order_item *item, error *err)
{
    switch (kind) {
    case ORDER_GROW:
        return host_slots_grow(s->host, item->slot) ||
               FAIL(err, "memory is short, so the host cache stays below its size for now");
    case ORDER_WRITE:
        return disk_cache_write(s->disk, &item->key, host_slots_at(s->host, item->slot), err);
    case ORDER_READ:
        return disk_cache_read(s->disk, &item->key, host_slots_at(s->host, item->slot)) ||
               FAIL(err, "a page in %s is missing or damaged, so it is computed again",
                    s->config.disk_folder);
    case ORDER_TOUCH:
        disk_cache_touch(s->disk, &item->key);
        return true;
    case ORDER_ERASE:
        return disk_cache_erase(s->disk, &item->key, err);
    default:
        CHECK(kind == ORDER_CLEAR);
        return disk_cache_clear(s->disk, err);
    }
}

static int carry_out(const storage *s, const tier_order *order, error *err)
{
    if ((s->is_closing && order->kind != ORDER_CLEAR) ||
        (!is_keeper(s) && order->kind != ORDER_GROW && order->kind != ORDER_LOAD))
        return order->n_items;
    if (order->kind == ORDER_SAVE || order->kind == ORDER_LOAD)
        return host_slots_copy(s->host, order, err) ? order->n_items : 0;
    int n_done = 0;
    while (n_done < order->n_items && carry_out_item(s, order->kind, &order->items[n_done], err))
        n_done++;
    return n_done;
}

static size_t order_bytes(const tier_order *order)
{
    return offsetof(tier_order, items) + order->n_items * sizeof *order->items;
}

static int64_t work(void *context, const void *message, size_t bytes)
{
    lane *own = context;
    tier_order order;
    CHECK(bytes <= sizeof order);
    memcpy(&order, message, bytes);
    error err;
    int64_t start_us = clock_us(), n_done = carry_out(own->storage, &order, &err);
    if (n_done < order.n_items && clock_ms() >= own->next_complaint_ms) {
        own->next_complaint_ms = clock_ms() + COMPLAINT_INTERVAL_MS;
        log_warn("%s", err.message);
    }
    return (n_done + 1) * TIME_RANGE_US - 1 - MIN(clock_us() - start_us, TIME_RANGE_US - 1);
}

static void give_order(void *context, tier_lane which, const tier_order *order)
{
    errands_order(((storage *)context)->lanes[which].errands, 0, order, order_bytes(order));
}

static void watch(const storage *s, const mailbox *box)
{
    CHECK(epoll_ctl(s->epoll_fd, EPOLL_CTL_ADD, mailbox_fd(box), &(struct epoll_event){.events = EPOLLIN}) ==
          0);
}

/* Otherwise its thread is left running. */
static bool ends_within(int seconds, void *(*job)(void *), void *context)
{
    pthread_t thread;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    return !pthread_create(&thread, NULL, job, context) && !pthread_timedjoin_np(thread, NULL, &deadline);
}

static void *open_folder(void *context)
{
    opening *o = context;
    o->disk = disk_cache_open(&o->config, &o->failure);
    return NULL;
}

/* In every rank at once. */
static bool disk_answers(storage *s)
{
    const storage_config *c = &s->config;
    ranks *r = courier_ranks(c->courier);
    s->opening.config = (disk_cache_config){
        .folder = c->disk_folder,
        .limit_bytes = c->disk_bytes,
        .kind = {.share = c->share, .page_bytes = c->store.n_layers * c->store.layer_page_bytes},
        .changes = ranks_own(r) ? NULL : s->changes};
    s->is_stuck_opening = is_keeper(s) && !ends_within(OPEN_PATIENCE_S, open_folder, &s->opening);
    if (ranks_least(r, !s->is_stuck_opening))
        return true;
    if (!ranks_own(r))
        log_warn("%s does not answer, so this worker runs without a disk cache", c->disk_folder);
    if (!s->is_stuck_opening)
        disk_cache_close(s->opening.disk);
    return false;
}

static bool adopt_disk(storage *s, error *err)
{
    const storage_config *c = &s->config;
    if (!(s->disk = s->opening.disk))
        return FAIL(err, "%s", s->opening.failure.message);
    uint64_t page_bytes = page_file_bytes(&s->opening.config.kind) * c->n_shares;
    s->n_disk_pages = (int)MAX(1, MIN(disk_cache_limit_bytes(s->disk) / page_bytes, MAX_TIER_PAGES));
    if (c->disk_bytes && c->disk_bytes < page_bytes)
        return FAIL(err, "--disk-cache-mib is less than one page, which takes %.1f MiB",
                    (double)page_bytes / (1 << 20));
    if (disk_cache_limit_bytes(s->disk) < page_bytes)
        log_warn(
            "%s has no free space, so this worker will store nothing there; --disk-cache-mib sets a size",
            c->disk_folder);
    return (s->watcher = disk_watcher_start(s->disk, err)) != NULL;
}

/* A keeper makes a memory file, and keeps it open until the others have opened it through /proc. */
static bool open_host(storage *s, error *err)
{
    const storage_config *c = &s->config;
    ranks *r = courier_ranks(c->courier);
    struct {
        int pid, fd;
    } files[RANK_LIMIT];
    int fd = c->is_shared && is_keeper(s) ? memfd_create("baton-host-cache", MFD_CLOEXEC) : -1;
    files[ranks_own(r)].pid = getpid();
    files[ranks_own(r)].fd = fd;
    ranks_pool(r, RANK_STEPS, files, sizeof *files);
    if (!is_keeper(s)) {
        char *path = xformat("/proc/%d/fd/%d", files[c->keeper].pid, files[c->keeper].fd);
        fd = open(path, O_RDWR | O_CLOEXEC);
        free(path);
    }
    if (c->is_shared && (fd < 0 || ftruncate(fd, (off_t)(c->n_host_pages * host_slot_bytes(&c->store)))))
        error_set(err, "cannot share the host cache between ranks: %s", strerror(errno));
    else
        s->host = host_slots_open(c->backend, &c->store, c->n_host_pages, fd, err);
    ranks_meet(r);
    if (fd >= 0)
        close(fd);
    return s->host != NULL;
}

static int pages_in(const storage *s, size_t bytes, int n_most)
{
    return (int)MAX(1, MIN(bytes / host_slot_bytes(&s->config.store), (size_t)n_most));
}

static bool open_parts(storage *s, error *err)
{
    const storage_config *c = &s->config;
    watch(s, s->changes);
    if (!open_host(s, err))
        return false;
    /* The first piece is ready for the first request. */
    host_slots_grow(s->host, pages_in(s, GROWTH_BYTES, c->n_host_pages));
    if (c->disk_folder && !disk_answers(s))
        s->config.disk_folder = NULL;
    if (c->disk_folder && is_keeper(s) && !adopt_disk(s, err)) {
        error_prefix(err, "--disk-cache");
        return false;
    }
    for (; s->n_lanes < (c->disk_folder ? N_LANES : LANE_WRITE); s->n_lanes++) {
        lane *added = &s->lanes[s->n_lanes];
        added->storage = s;
        if (!(added->errands = errands_open(c->courier, c->backend, work, added, err)))
            return false;
        watch(s, errands_results(added->errands));
    }
    ranks_meet(courier_ranks(c->courier));
    return true;
}

bool storage_open(const storage_config *config, storage **out, error *err)
{
    storage *s = xmalloc(sizeof *s);
    *s = (storage){.config = *config,
                   .changes = mailbox_create(sizeof(disk_change)),
                   .epoll_fd = epoll_create1(EPOLL_CLOEXEC)};
    CHECK(s->epoll_fd >= 0);
    *out = s;
    return open_parts(s, err);
}

static void *end_threads(void *context)
{
    storage *s = context;
    disk_watcher_stop(s->watcher);
    for (int i = 0; i < s->n_lanes; i++)
        errands_close(s->lanes[i].errands);
    return NULL;
}

bool storage_close(storage *s)
{
    if (!s)
        return true;
    s->is_closing = true;
    if (s->is_stuck_opening || (s->disk && !ends_within(CLOSE_PATIENCE_S, end_threads, s)))
        return false;
    if (!s->disk)
        end_threads(s);
    disk_cache_close(s->disk);
    host_slots_close(s->host);
    mailbox_free(s->changes);
    close(s->epoll_fd);
    free(s);
    return true;
}

void storage_log(const storage *s)
{
    if (s)
        log_info("host memory caches up to %d tokens", s->config.n_host_pages * PAGE_TOKENS);
    if (s && s->disk)
        log_info("%s caches up to %d tokens, within %.1f GB", s->config.disk_folder,
                 s->n_disk_pages * PAGE_TOKENS, (double)disk_cache_limit_bytes(s->disk) / 1e9);
}

tiers *storage_create_tiers(storage *s, page_pool *pool)
{
    if (!s)
        return tiers_create(&(tiers_setup){.pool = pool});
    return tiers_create(&(tiers_setup){.pool = pool,
                                       .n_host_pages = s->config.n_host_pages,
                                       .n_disk_pages = s->n_disk_pages,
                                       .n_growth_pages = pages_in(s, GROWTH_BYTES, MAX_TIER_PAGES),
                                       .n_copy_pages = pages_in(s, COPY_BYTES, MAX_ORDER_ITEMS),
                                       .n_disk_copy_pages = pages_in(s, DISK_COPY_BYTES, MAX_ORDER_ITEMS),
                                       .storage = s,
                                       .order = give_order});
}

int storage_fd(const storage *s)
{
    return s ? s->epoll_fd : -1;
}

void storage_deliver(storage *s, tiers *to)
{
    if (!s)
        return;
    for (int i = 0; i < s->n_lanes; i++)
        for (errand_result result; mailbox_take(errands_results(s->lanes[i].errands), &result);)
            tiers_on_result(
                to, &(order_result){.lane = i,
                                    .n_done = (int)(result.least / TIME_RANGE_US),
                                    .busy_ms =
                                        (double)(TIME_RANGE_US - 1 - result.least % TIME_RANGE_US) / 1000});
    disk_change change;
    for (int i = 0; i < CHANGES_AT_ONCE && mailbox_take(s->changes, &change); i++)
        tiers_on_disk_change(to, &change.key, change.is_there);
    bool is_hung = tiers_report(to, TIER_DISK).is_hung;
    if (is_hung && !s->was_hung)
        log_warn("%s does not answer, so its pages are computed until it does", s->config.disk_folder);
    s->was_hung = is_hung;
}
