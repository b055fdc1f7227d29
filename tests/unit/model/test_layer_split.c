/* Hand-offs between owners that pack sliding and full layers differently, leg by leg and without a network.
 */
#include "backend/backend.h"
#include "base/macros.h"
#include "model/cache_plan.h"
#include "tests/unit/unit.h"

enum { N_LAYERS = 12, PERIOD = 4, N_OWN = 3, N_WINDOW = 2, MAX_RANKS = 16, N_RUNS = 4 };

typedef struct {
    int n_heads, head_bytes;
} heads;

typedef struct {
    heads full, sliding;
    int sizes[6];
} shape;

typedef struct {
    int index, n_ranks;
    layer_cache layers[N_LAYERS];
    cache_place places[N_LAYERS];
    cache_plan plan;
    page_store store;
    rank_pages pages;
    int32_t listed[N_OWN + N_WINDOW * N_LAYERS];
    int n_listed;
} rank;

/* As GQA's rows in FP8: keys, values, and a scale for each head of both. */
static row_columns columns_for(heads h, int n_heads)
{
    row_columns columns = {.n_runs = N_RUNS};
    for (int i = 0; i < N_RUNS; columns.row_bytes += columns.runs[i++].bytes)
        columns.runs[i] =
            (column_run){.at = columns.row_bytes, .bytes = n_heads * (i < 2 ? h.head_bytes : 4)};
    columns.row_bytes = ROUND_UP(columns.row_bytes, 16);
    return columns;
}

static layer_cache declare(heads h, int window, int n_ranks)
{
    int n_own = MAX(1, h.n_heads / n_ranks);
    row_split split = {.own = columns_for(h, n_own),
                       .n_shards = h.n_heads / n_own,
                       .n_heads = h.n_heads,
                       .whole_row_bytes = columns_for(h, h.n_heads).row_bytes};
    return (layer_cache){.row_bytes = split.own.row_bytes, .window = window, .split = split};
}

static void open_rank(rank *r, const shape *s, int index, int n_ranks)
{
    *r = (rank){.index = index, .n_ranks = n_ranks};
    for (int i = 0; i < N_LAYERS; i++)
        r->layers[i] =
            (i + 1) % PERIOD ? declare(s->sliding, PAGE_TOKENS, n_ranks) : declare(s->full, 0, n_ranks);
    r->plan = cache_plan_make(r->layers, N_LAYERS, n_ranks, r->places);
    assert_int_not_equal(r->plan.layers.n_parts, 0);
    r->store = cache_plan_store(&r->plan);
    r->store.n_pages = r->n_listed = N_OWN + N_WINDOW * r->plan.sliding.n_parts;
    r->store.base = xcalloc(r->n_listed, cache_plan_page_bytes(&r->plan));
    for (int i = 0; i < r->n_listed; i++)
        r->listed[i] = (r->n_listed - i + n_ranks) % r->n_listed;
    shard own = shard_of_rank(r->plan.split.n_shards, index, n_ranks);
    r->pages = (rank_pages){.store = &r->store,
                            .rows = &r->plan.split,
                            .state = &r->plan.state,
                            .layers = &r->plan.layers,
                            .own = {.rows = own, .state = own}};
}

/* Writes, or else compares with, bytes that depend only on the layer, the token and the model's head. */
static void visit_row(const rank *r, int layer, int token, bool writes)
{
    const row_split *split = &r->layers[layer].split;
    cache_place place = r->places[layer];
    int index = token / PAGE_TOKENS, first_head = r->index * split->n_heads / r->n_ranks;
    size_t page = r->listed[place.table ? N_OWN + index * r->plan.sliding.n_parts + place.table - 1 : index];
    size_t row = ((size_t)place.layer * r->store.n_pages + page) * PAGE_TOKENS + token % PAGE_TOKENS;
    uint8_t *bytes = (uint8_t *)r->store.base + row * (r->store.layer_page_bytes / PAGE_TOKENS) + place.at;
    for (int i = 0; i < N_RUNS; i++) {
        column_run run = split->own.runs[i];
        int skipped = first_head * run.bytes / (split->n_heads / split->n_shards);
        for (int at = 0; at < run.bytes; at++) {
            uint8_t due = (uint8_t)random_at(random_at(layer * N_RUNS + i, token), skipped + at);
            if (writes)
                bytes[run.at + at] = due;
            else if (bytes[run.at + at] != due)
                fail_msg("rank %d of %d has a wrong byte in layer %d", r->index, r->n_ranks, layer);
        }
    }
}

static void visit(const rank *r, bool writes)
{
    for (int layer = 0; layer < N_LAYERS; layer++)
        for (int token = 0; token < (r->layers[layer].window ? N_WINDOW : N_OWN) * PAGE_TOKENS; token++)
            visit_row(r, layer, token, writes);
}

static bool open_leg(const rank *r, const rank *other, bool receives, bool is_state, leg *l)
{
    if (!leg_between(&r->pages, other->pages.own, receives, is_state, l))
        return false;
    assert_false(leg_close_list(l, r->n_listed, 0));
    assert_true(leg_close_list(l, r->n_listed, r->n_listed - N_OWN));
    return true;
}

static void copy_leg(backend *b, const rank *r, const leg *l, void *staging, bool gathers)
{
    leg_room room = {0};
    int n_pages = (int)leg_count_pages(l, r->n_listed);
    for (int first = 0; first < n_pages; first += 2) {
        leg_message m = {.listed = r->listed,
                         .n_listed = r->n_listed,
                         .first = first,
                         .count = MIN(2, n_pages - first),
                         .staging = (char *)staging + first * l->page_bytes};
        for (int i = 0; i < leg_count_copies(l); i++) {
            page_copy_op op = leg_copy(&r->pages, l, &m, i, &room);
            error err;
            assert_ok(gathers ? b->pages_gather(b, &op, &(uint64_t){0}, &err)
                              : b->pages_scatter(b, &op, &err),
                      err);
        }
    }
    vec_free(&room.pages);
}

/* Returns the bytes that went. */
static size_t move_leg(backend *b, const rank *from, const rank *to, bool is_state)
{
    leg out, in;
    if (!open_leg(from, to, false, is_state, &out))
        return 0;
    assert_true(open_leg(to, from, true, is_state, &in));
    size_t bytes = leg_count_pages(&out, from->n_listed) * out.page_bytes;
    assert_int_equal(bytes, leg_count_pages(&in, to->n_listed) * in.page_bytes);
    void *staging = xmalloc(bytes + 1);
    copy_leg(b, from, &out, staging, true);
    copy_leg(b, to, &in, staging, false);
    free(staging);
    return bytes;
}

static size_t bytes_wanted(const rank *r)
{
    size_t bytes = 0;
    for (const layer_cache *layer = r->layers; layer < r->layers + N_LAYERS; layer++)
        bytes += (layer->window ? N_WINDOW : N_OWN) * columns_piece_bytes(&layer->split.own, &r->store);
    return bytes;
}

static void check_pair(backend *b, const shape *s, int n_senders, int n_receivers)
{
    static rank senders[MAX_RANKS], receiver;
    for (int i = 0; i < n_senders; i++) {
        open_rank(&senders[i], s, i, n_senders);
        visit(&senders[i], true);
    }
    for (int index = 0; index < n_receivers; index++) {
        open_rank(&receiver, s, index, n_receivers);
        size_t bytes = 0;
        for (int i = 0; i < 2 * n_senders; i++)
            bytes += move_leg(b, &senders[i / 2], &receiver, i % 2);
        visit(&receiver, false);
        assert_int_equal(bytes, bytes_wanted(&receiver));
        free(receiver.store.base);
    }
    for (int i = 0; i < n_senders; i++)
        free(senders[i].store.base);
}

static void each_rank_gets_each_of_its_heads_once_from_any_number_of_ranks(void **state)
{
    (void)state;
    static const shape shapes[] = {
        {{2, 32}, {8, 16}, {1, 2, 4, 8, 16}}, /* Gemma 4 26B-A4B's heads, narrowed */
        {{1, 32}, {2, 16}, {1, 2, 4}},        /* whose rows are equally wide in one rank */
        {{6, 48}, {12, 16}, {1, 2, 3, 6, 12}},
        {{4, 16}, {2, 16}, {1, 2, 4}},
    };
    error err;
    backend *b = backend_open_cpu(NULL, 1, &err);
    assert_ok(b, err);
    for (const shape *s = shapes; s < shapes + COUNT_OF(shapes); s++)
        for (const int *from = s->sizes; *from; from++)
            for (const int *to = s->sizes; *to; to++)
                if (from != to)
                    check_pair(b, s, *from, *to);
    b->close(b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rank_gets_each_of_its_heads_once_from_any_number_of_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
