#include "transfer/shard.h"

#include "base/error.h"
#include "base/macros.h"

shard shard_of_rank(int n_shards, int rank, int n_ranks)
{
    int count = MAX(1, n_shards);
    return (shard){.index = (uint16_t)(rank * count / MAX(1, n_ranks)), .count = (uint16_t)count};
}

size_t state_split_head_bytes(const state_split *split)
{
    size_t bytes = 0;
    for (int i = 0; i < split->n_runs; i++)
        bytes += (size_t)split->runs[i].n_each * split->runs[i].slots.slot_bytes;
    return bytes;
}

size_t layer_set_whole_bytes(const layer_set *set)
{
    return (size_t)set->n_layers * PAGE_TOKENS * set->rows.whole_row_bytes;
}

size_t row_split_whole_piece(const row_split *split, const page_store *own)
{
    return split->own.n_runs ? (size_t)PAGE_TOKENS * split->whole_row_bytes
                             : own->layer_page_bytes * MAX(1, split->n_shards);
}

/* Of the `other.count` equal parts of `own`, those that `other` has too. */
typedef struct {
    int64_t first, count;
} overlap;

static overlap overlap_of(shard own, shard other)
{
    int64_t start = (int64_t)own.index * other.count, others_start = (int64_t)other.index * own.count;
    int64_t first = MAX(start, others_start), end = MIN(start + other.count, others_start + own.count);
    return (overlap){.first = first - start, .count = end - first};
}

bool shards_overlap(shard a, shard b)
{
    return overlap_of(a, b).count > 0;
}

static bool cut_rows(const rank_pages *r, shard other, overlap common, leg *l)
{
    l->columns = r->own.rows.count == other.count ? (row_columns){0} : r->rows->own;
    for (column_run *run = l->columns.runs; run < l->columns.runs + l->columns.n_runs; run++) {
        int64_t skipped = run->bytes * common.first, taken = run->bytes * common.count;
        if (skipped % (other.count * COLUMN_ALIGN) || taken % (other.count * COLUMN_ALIGN))
            return false;
        *run =
            (column_run){.at = run->at + (int)(skipped / other.count), .bytes = (int)(taken / other.count)};
    }
    l->page_bytes = r->store->n_layers * columns_piece_bytes(&l->columns, r->store);
    return r->own.rows.count == other.count || l->columns.n_runs;
}

static bool cut_state(const rank_pages *r, shard other, overlap common, leg *l)
{
    int64_t skipped = r->state->n_heads * common.first, taken = r->state->n_heads * common.count;
    l->first_head = (int)(skipped / other.count);
    l->n_heads = (int)(taken / other.count);
    l->page_bytes = state_split_head_bytes(r->state);
    return l->n_state_pages && taken && skipped % other.count == 0 && taken % other.count == 0;
}

/* Here a shard is a rank, so it may lie inside a head, which its neighbours then have too. Of the senders
 * that have a head which a receiver wants, the first sends it. */
static void cut_layers(const rank_pages *r, shard other, overlap common, bool receives, leg *l)
{
    l->layers = l->is_state ? &r->layers->sliding : &r->layers->full;
    l->n_parts = l->is_state ? r->layers->n_parts : 1;
    shard own = share_part(r->own, l->is_state);
    const row_split *rows = &l->layers->rows;
    int64_t n_steps = (int64_t)own.count * other.count, own_start = (int64_t)own.index * other.count;
    int64_t start = own_start + common.first, first_head = start * rows->n_heads / n_steps;
    int n_skipped = (int)(first_head - own_start * rows->n_heads / n_steps);
    int n_taken = (int)(CEIL_DIV((start + common.count) * rows->n_heads, n_steps) - first_head);
    l->is_idle =
        start * rows->n_heads % n_steps && start != (receives ? own_start : (int64_t)other.index * own.count);
    l->columns = rows->own;
    for (column_run *run = l->columns.runs; run < l->columns.runs + l->columns.n_runs; run++) {
        int head_bytes = run->bytes / (rows->n_heads / rows->n_shards);
        *run = (column_run){.at = run->at + n_skipped * head_bytes, .bytes = n_taken * head_bytes};
    }
    l->page_bytes = l->layers->n_layers * columns_piece_bytes(&l->columns, r->store);
}

bool leg_between(const rank_pages *r, rank_share other, bool receives, bool is_state, leg *out)
{
    shard theirs = share_part(other, is_state);
    overlap common = overlap_of(share_part(r->own, is_state), theirs);
    *out = (leg){.is_state = is_state,
                 .n_state_pages = state_has_own_legs(r->own, other) ? r->state->n_pages : 0};
    if (common.count <= 0)
        return false;
    if (!r->layers->n_parts || !state_has_own_legs(r->own, other))
        return (is_state ? cut_state : cut_rows)(r, theirs, common, out);
    cut_layers(r, theirs, common, receives, out);
    return true;
}

/* A loan lists no window, and does not say which of its pages are parts, so it cannot go layer by layer. */
bool leg_close_list(leg *l, size_t n_listed, size_t n_sliding)
{
    if (l->layers)
        l->n_state_pages = (int)n_sliding;
    return n_listed >= (size_t)l->n_state_pages && (!l->layers || (n_sliding && n_sliding % l->n_parts == 0));
}

size_t leg_count_pages(const leg *l, size_t n_listed)
{
    CHECK(n_listed >= (size_t)l->n_state_pages);
    if (l->is_idle)
        return 0;
    if (l->is_state)
        return l->layers ? l->n_state_pages / l->n_parts : l->n_heads;
    return n_listed - l->n_state_pages;
}

/* Where state_slot finds them. */
static void add_slots(const page_store *store, const int32_t *state_pages, state_slots slots, int first,
                      int count, pool_span_vec *spans)
{
    int in_piece = (int)store->layer_page_bytes / slots.slot_bytes;
    for (int slot = slots.first_slot + first, end = slot + count, taken; slot < end; slot += taken) {
        size_t piece = slot / in_piece, page = state_pages[piece / store->n_layers];
        taken = MIN(end - slot, in_piece - slot % in_piece);
        vec_push(spans, (pool_span){.at = (piece % store->n_layers * store->n_pages + page) *
                                              store->layer_page_bytes +
                                          (size_t)(slot % in_piece) * slots.slot_bytes,
                                    .bytes = taken * slots.slot_bytes});
    }
}

static page_copy_op copy_state(const rank_pages *r, const leg *l, const leg_message *m, pool_span_vec *spans)
{
    spans->count = 0;
    for (int head = l->first_head + (int)m->first, end = head + m->count; head < end; head++)
        for (int i = 0; i < r->state->n_runs; i++)
            add_slots(r->store, m->listed + m->n_listed - l->n_state_pages, r->state->runs[i].slots,
                      head * r->state->runs[i].n_each, r->state->runs[i].n_each, spans);
    return (page_copy_op){
        .store = *r->store, .staging = m->staging, .spans = spans->items, .n_spans = (int)spans->count};
}

/* The backend sees a pool of the one layer of the pages in which these rows lie. */
static page_copy_op copy_layer(const rank_pages *r, const leg *l, const leg_message *m, int index,
                               leg_room *room)
{
    cache_place place = r->layers->places[l->layers->first_place + index];
    const int32_t *listed =
        l->is_state ? m->listed + m->n_listed - l->n_state_pages + place.table - 1 : m->listed;
    room->pages.count = 0;
    for (size_t i = m->first; i < m->first + m->count; i++)
        vec_push(&room->pages, listed[i * l->n_parts]);
    page_copy_op op = {
        .store = *r->store, .pages = room->pages.items, .n_pages = m->count, .columns = l->columns};
    op.store.base =
        (char *)op.store.base + (size_t)place.layer * op.store.n_pages * op.store.layer_page_bytes;
    op.store.n_layers = 1;
    op.columns.row_bytes = (int)(op.store.layer_page_bytes / PAGE_TOKENS);
    for (int i = 0; i < op.columns.n_runs; i++)
        op.columns.runs[i].at += place.at;
    op.staging = (char *)m->staging + (size_t)index * m->count * columns_piece_bytes(&op.columns, &op.store);
    return op;
}

page_copy_op leg_copy(const rank_pages *r, const leg *l, const leg_message *m, int index, leg_room *room)
{
    if (l->layers)
        return copy_layer(r, l, m, index, room);
    if (l->is_state)
        return copy_state(r, l, m, &room->spans);
    return (page_copy_op){.store = *r->store,
                          .pages = m->listed + m->first,
                          .n_pages = m->count,
                          .staging = m->staging,
                          .columns = l->columns};
}
