/* Host memory and a disk that keep the contract of tier_order.h and no more: they are slow, they fail, and
 * the disk hangs, loses files and damages them. All workers share the one disk, which outlives them. */
#include "tests/simulation/world.h"

typedef struct disk_file {
    digest key;
    toy_page page;
    bool is_damaged;
} disk_file;

typedef struct {
    sim_worker *owner;
    tier_lane lane;
    tier_order order;
} errand;

static disk_file *file_of(const digest *key)
{
    for (size_t i = 0; i < world.files.count; i++)
        if (digest_equal(&world.files.items[i].key, key))
            return &world.files.items[i];
    return NULL;
}

static void delete_file(disk_file *file)
{
    if (file)
        *file = world.files.items[--world.files.count];
}

static bool carry_out(sim_worker *w, order_kind kind, const order_item *item)
{
    disk_file *file = file_of(&item->key);
    if (kind <= ORDER_READ && storm_strikes(40))
        return false;
    if (kind == ORDER_SAVE) {
        w->slots[item->slot] = w->model.pages[item->page];
    } else if (kind == ORDER_LOAD) {
        w->model.pages[item->page] = w->slots[item->slot];
        seen.loads++;
    } else if (kind == ORDER_WRITE && !file) {
        vec_push(&world.files, (disk_file){.key = item->key, .page = w->slots[item->slot]});
    } else if (kind == ORDER_READ) {
        if (file && storm_strikes(10))
            file->is_damaged = true;
        bool is_whole = file && !file->is_damaged;
        w->slots[item->slot] = is_whole ? file->page : (toy_page){0};
        seen.reads += is_whole;
        seen.bad_reads += !is_whole;
        return is_whole;
    } else if (kind == ORDER_ERASE) {
        delete_file(file);
    } else if (kind == ORDER_CLEAR) {
        world.files.count = 0;
    }
    return true;
}

static void finish(void *context)
{
    errand *e = context;
    order_result result = {.lane = e->lane, .busy_ms = 1};
    while (e->owner->alive && result.n_done < e->order.n_items &&
           carry_out(e->owner, e->order.kind, &e->order.items[result.n_done]))
        result.n_done++;
    vec_push(&e->owner->results, result);
    after(0, worker_wake, e->owner);
}

static void take_order(void *context, tier_lane lane, const tier_order *order)
{
    sim_worker *w = context;
    errand *e = xmalloc(sizeof *e);
    *e = (errand){.owner = w, .lane = lane, .order = *order};
    vec_push(&world.errands, e);
    bool hangs = lane >= LANE_WRITE && storm_strikes(40);
    seen.disk_hangs += hangs;
    w->lane_free_ms[lane] = MAX(w->lane_free_ms[lane], world.agenda.now_ms) + 1 + below(hangs ? 7000 : 20);
    agenda_add(&world.agenda, w->lane_free_ms[lane], finish, e);
}

tiers *storage_attach(sim_worker *w, page_pool *pool)
{
    int n_host_pages = below(4) ? 1 + (int)below(60) : 0;
    tiers_setup setup = {.pool = pool,
                         .n_host_pages = n_host_pages,
                         .n_disk_pages = n_host_pages && below(2) ? 1 + (int)below(100) : 0,
                         .n_growth_pages = 1 + (int)below(20),
                         .n_copy_pages = 1 + (int)below(4),
                         .n_disk_copy_pages = 1 + (int)below(3),
                         .storage = w,
                         .order = take_order};
    if (world.leans_on_disk) {
        setup.n_host_pages = 1 + (int)below(6);
        setup.n_disk_pages = 200;
    }
    w->slots = xcalloc(setup.n_host_pages, sizeof *w->slots);
    return tiers_create(&setup);
}

void storage_scan(tiers *t)
{
    for (size_t i = 0; i < world.files.count && tiers_report(t, TIER_DISK).n_most; i++)
        tiers_on_disk_change(t, &world.files.items[i].key, true);
}

void storage_free(void)
{
    for (size_t i = 0; i < world.errands.count; i++)
        free(world.errands.items[i]);
    vec_free(&world.errands);
    vec_free(&world.files);
}
