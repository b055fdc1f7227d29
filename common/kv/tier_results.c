/* What the tiers do when an order has been carried out, or the disk has changed. */
#include "base/macros.h"
#include "kv/tiers_state.h"

enum { GROWTH_RETRY_MS = 10000 };

static const double RATE_SMOOTHING = 0.1;

void tiers_on_disk_change(tiers *t, const digest *key, bool is_there)
{
    page_counts disk = page_pool_counts(t->disk);
    int32_t slot;
    if (!is_there) {
        page_pool_withdraw(t->disk, key);
    } else if (!page_pool_has(t->disk, key)) {
        page_pool_grow(t->disk, MIN(disk.total + !disk.free, t->setup.n_disk_pages));
        CHECK(page_pool_take(t->disk, 1, &slot));
        page_pool_publish(t->disk, slot, key);
        page_pool_release(t->disk, slot);
        t->n_added_in_epoch++;
    }
}

static void end_fill(tiers *t, const job *ended, bool is_done)
{
    const digest *key = &ended->item.key;
    t->n_saves_for_disk -= ended->is_for_disk;
    if (!ended->is_void) {
        idmap_remove(&t->filling, page_key_short(key));
        if (is_done)
            page_pool_publish(t->host, ended->item.slot, key);
        else if (ended->kind == ORDER_READ)
            tiers_erase(t, key);
        fetch_on_filled(t, key);
        if (ended->is_for_disk)
            tiers_add_write(t, key);
    }
    tiers_release_slot(t, ended->item.slot, ended->is_wanted);
}

static void end_write(tiers *t, const job *ended, bool is_done)
{
    page_pool_unpin(t->host, ended->item.slot);
    if (ended->is_void)
        return;
    idmap_remove(&t->writing, page_key_short(&ended->item.key));
    if (is_done)
        tiers_on_disk_change(t, &ended->item.key, true);
}

static void end_load(tiers *t, const job *ended, bool is_done)
{
    if (!is_done)
        page_pool_withdraw(t->host, &ended->item.key);
    tiers_release_slot(t, ended->item.slot, false);
    fetch_on_arrival(t, &ended->item.key, is_done);
}

static void end_job(tiers *t, const job *ended, bool is_done)
{
    switch (ended->kind) {
    case ORDER_GROW:
        if (is_done)
            page_pool_grow(t->host, MAX(ended->item.slot, page_pool_counts(t->host).total));
        else
            t->next_growth_ms = t->now_ms + GROWTH_RETRY_MS;
        break;
    case ORDER_SAVE:
        page_pool_unpin(t->pool, ended->item.page);
        end_fill(t, ended, is_done);
        break;
    case ORDER_READ:
        end_fill(t, ended, is_done);
        break;
    case ORDER_LOAD:
        end_load(t, ended, is_done);
        break;
    case ORDER_WRITE:
        end_write(t, ended, is_done);
        break;
    default:
        break;
    }
}

static void count_result(tiers *t, order_kind kind, int n_items, const order_result *result)
{
    tier_report *report = &t->reports[result->lane >= LANE_WRITE ? TIER_DISK : TIER_HOST];
    report->n_failures += result->n_done < n_items;
    if (kind == ORDER_SAVE || kind == ORDER_WRITE)
        report->n_stored += result->n_done;
    if ((kind != ORDER_LOAD && kind != ORDER_READ) || !result->n_done)
        return;
    report->n_loaded += result->n_done;
    double page_ms = result->busy_ms / result->n_done / (kind == ORDER_READ ? N_READ_LANES : 1);
    report->page_ms += (page_ms - report->page_ms) * (report->page_ms > 0 ? RATE_SMOOTHING : 1);
}

void tiers_on_result(tiers *t, const order_result *result)
{
    tiers_read_news(t);
    t->has_read |= result->lane >= LANE_READ;
    t->lanes[result->lane].is_timed = false;
    bool is_last = false;
    for (int n_items = 1; !is_last; n_items++) {
        job *ended = tiers_take_job(t, result->lane);
        end_job(t, ended, n_items <= result->n_done);
        if ((is_last = ended->ends_order))
            count_result(t, ended->kind, n_items, result);
        free(ended);
    }
}
