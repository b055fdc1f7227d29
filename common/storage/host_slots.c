#include "storage/host_slots.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "base/memory.h"
#include "base/vec.h"

enum { FAULTING_THREADS = 4 };
enum { RESERVE_DIVISOR = 10 }; /* This part of all memory is always left to others. */

struct host_slots {
    backend *backend;
    page_store store;
    size_t slot_bytes;
    int n_slots, n_most;
    char *memory;
    VEC(char *) pinned; /* where each run starts */
    backend_stream *saving, *loading;
};

size_t host_slot_bytes(const page_store *store)
{
    return ROUND_UP(store->n_layers * store->layer_page_bytes, SLOT_ALIGN);
}

host_slots *host_slots_open(backend *b, const page_store *store, int n_most, int shared_fd, error *err)
{
    size_t slot_bytes = host_slot_bytes(store);
    /* Without access, the range counts against no limit. */
    char *memory = mmap(NULL, n_most * slot_bytes, PROT_NONE,
                        shared_fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, shared_fd, 0);
    if (memory == MAP_FAILED) {
        error_set(err, "cannot reserve addresses for the host cache: %s", strerror(errno));
        return NULL;
    }
    madvise(memory, n_most * slot_bytes, MADV_HUGEPAGE);
    host_slots *h = xmalloc(sizeof *h);
    *h = (host_slots){
        .backend = b, .store = *store, .slot_bytes = slot_bytes, .n_most = n_most, .memory = memory};
    if (!b->is_gpu || ((h->saving = b->stream_open(b, err)) && (h->loading = b->stream_open(b, err))))
        return h;
    host_slots_close(h);
    return NULL;
}

void host_slots_close(host_slots *h)
{
    if (!h)
        return;
    backend *b = h->backend;
    if (h->saving)
        b->stream_close(b, h->saving);
    if (h->loading)
        b->stream_close(b, h->loading);
    for (size_t i = 0; i < h->pinned.count; i++)
        b->unpin_host(h->pinned.items[i]);
    vec_free(&h->pinned);
    munmap(h->memory, h->n_most * h->slot_bytes);
    free(h);
}

typedef struct {
    char *start;
    size_t bytes;
} span;

static void *touch(void *context)
{
    const span *own = context;
    for (size_t at = 0; at < own->bytes; at += SLOT_ALIGN)
        own->start[at] = 0;
    return NULL;
}

/* One thread takes memory more slowly than a GPU fills it. */
static void fault_in(char *run, size_t bytes)
{
    span parts[FAULTING_THREADS];
    pthread_t threads[FAULTING_THREADS];
    bool is_started[FAULTING_THREADS];
    size_t part_bytes = ROUND_UP(CEIL_DIV(bytes, FAULTING_THREADS), SLOT_ALIGN);
    for (size_t i = 0; i < FAULTING_THREADS; i++) {
        size_t at = MIN(i * part_bytes, bytes);
        parts[i] = (span){.start = run + at, .bytes = MIN(part_bytes, bytes - at)};
        is_started[i] = i && !pthread_create(&threads[i], NULL, touch, &parts[i]);
    }
    for (int i = 0; i < FAULTING_THREADS; i++)
        if (is_started[i])
            pthread_join(threads[i], NULL);
        else
            touch(&parts[i]);
}

bool host_slots_grow(host_slots *h, int n_total)
{
    CHECK(n_total <= h->n_most);
    if (n_total <= h->n_slots)
        return true;
    backend *b = h->backend;
    char *run = h->memory + h->n_slots * h->slot_bytes;
    size_t bytes = (n_total - h->n_slots) * h->slot_bytes;
    host_memory now = memory_measure("");
    if (now.available_bytes < bytes + now.total_bytes / RESERVE_DIVISOR ||
        mprotect(run, bytes, PROT_READ | PROT_WRITE))
        return false;
    /* The faults come first, so that pinning is short. */
    fault_in(run, bytes);
    if (b->is_gpu)
        lulls_await(&b->launch_lulls);
    if (b->is_gpu && !b->pin_host(run, bytes)) {
        madvise(run, bytes, MADV_DONTNEED);
        return false;
    }
    if (b->is_gpu)
        vec_push(&h->pinned, run);
    h->n_slots = n_total;
    return true;
}

void *host_slots_at(const host_slots *h, int32_t slot)
{
    CHECK(slot >= 0 && slot < h->n_most);
    return h->memory + slot * h->slot_bytes;
}

static bool copy_page(const host_slots *h, const order_item *item, bool saves, error *err)
{
    backend *b = h->backend;
    CHECK(item->page >= 0 && item->page < h->store.n_pages);
    page_copy_op op = {
        .store = h->store, .pages = &item->page, .n_pages = 1, .staging = host_slots_at(h, item->slot)};
    if (!b->is_gpu)
        return saves ? b->pages_gather(b, &op, &(uint64_t){0}, err) : b->pages_scatter(b, &op, err);
    b->page_dma(&h->store, item->page, op.staging, saves, saves ? h->saving : h->loading);
    return true;
}

bool host_slots_copy(const host_slots *h, const tier_order *order, error *err)
{
    backend *b = h->backend;
    bool saves = order->kind == ORDER_SAVE;
    for (int i = 0; i < order->n_items; i++)
        if (!copy_page(h, &order->items[i], saves, err))
            return false;
    return !b->is_gpu || b->stream_wait(b, saves ? h->saving : h->loading, err);
}
