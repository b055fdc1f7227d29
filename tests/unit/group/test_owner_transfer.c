/* Pages between owners of every size, over UCX. A row is [K heads | V heads | a scale for each K head]. Where
 * there is state, it takes the last page of a transfer. */
#include "base/macros.h"
#include "base/random.h"
#include "group/owner_transfer.h"
#include "tests/unit/group/owner.h"
#include "tests/unit/unit.h"

enum { N_LAYERS = 2, N_PAGES = 12, HALF = N_PAGES / 2, N_RUNS = 3, PATIENCE_MS = 30000 };

static const int HEAD_BYTES[N_RUNS] = {16, 32, 4};
static const int32_t SENT[HALF] = {5, 0, 3, 1, 4, 2}, RECEIVED[HALF] = {7, 11, 6, 8, 10, 9};

typedef struct {
    int n_kv_heads, n_state_heads;
} head_counts;

typedef struct {
    int first_head, first_state_head;
    transfer_config config;
    owner_transfer *transfer;
} pool;

static row_columns columns_for(int n_heads)
{
    row_columns columns = {.n_runs = N_RUNS};
    for (int i = 0; i < N_RUNS; columns.row_bytes += columns.runs[i++].bytes)
        columns.runs[i] = (column_run){.at = columns.row_bytes, .bytes = n_heads * HEAD_BYTES[i]};
    columns.row_bytes = ROUND_UP(columns.row_bytes, 16);
    return columns;
}

/* Writes, or else compares with, what every owner of `origin` ranks starts with in its page `as`. */
static bool visit_page(const pool *p, int page, int origin, int as, bool writes)
{
    const row_columns *own = &p->config.split.own;
    bool same = true;
    for (int row = 0; row < N_LAYERS * PAGE_TOKENS; row++) {
        size_t index = (row / PAGE_TOKENS * N_PAGES + page) * PAGE_TOKENS + row % PAGE_TOKENS;
        for (int run = 0; run < N_RUNS; run++) {
            uint8_t *bytes = (uint8_t *)p->config.store.base + index * own->row_bytes + own->runs[run].at;
            uint64_t seed = random_at(random_at(origin * N_PAGES + as, row), run);
            for (int i = 0; i < own->runs[run].bytes; i++) {
                uint8_t due = (uint8_t)random_at(seed, p->first_head * HEAD_BYTES[run] + i);
                bytes[i] = writes ? due : bytes[i];
                same &= bytes[i] == due;
            }
        }
    }
    return same;
}

/* Likewise for its state. Slots do not fill a piece, and a head's may lie in two. */
static bool visit_state(const pool *p, int page, int origin, bool writes)
{
    const state_split *state = &p->config.state;
    const int32_t pages[] = {page};
    row_places at = {.store = p->config.store, .pages = pages};
    bool same = true;
    for (int run = 0; run < state->n_runs; run++) {
        int n_each = state->runs[run].n_each;
        for (int slot = 0; slot < state->n_heads * n_each; slot++) {
            uint8_t *bytes = (uint8_t *)state_slot(&at, &state->runs[run].slots, COUNT_OF(pages), slot);
            uint64_t seed = random_at(random_at(origin, run), p->first_state_head * n_each + slot);
            for (int i = 0; i < state->runs[run].slots.slot_bytes; i++) {
                bytes[i] = writes ? (uint8_t)random_at(seed, i) : bytes[i];
                same &= bytes[i] == (uint8_t)random_at(seed, i);
            }
        }
    }
    return same;
}

static void add_state(pool *p, const test_rank *r, int n_heads)
{
    enum { N_EACH = 3, SLOT_BYTES = 368 };
    int n_own = n_heads / r->n_ranks;
    p->first_state_head = r->rank * n_own;
    p->config.state =
        (state_split){.n_shards = r->n_ranks,
                      .n_heads = n_own,
                      .n_pages = 1,
                      .n_runs = 2,
                      .runs = {{.slots = {.slot_bytes = SLOT_BYTES, .first_slot = 5}, .n_each = N_EACH},
                               {.slots = {.slot_bytes = 48}, .n_each = 1}}};
    visit_state(p, SENT[HALF - 1], r->n_ranks, true);
}

static void open_pool(test_rank *r, const void *heads)
{
    const head_counts *counts = heads;
    int n_heads = counts->n_kv_heads, n_own = MAX(1, n_heads / r->n_ranks);
    row_split split = {.own = columns_for(n_own),
                       .n_shards = n_heads / n_own,
                       .whole_row_bytes = columns_for(n_heads).row_bytes};
    size_t piece_bytes = (size_t)PAGE_TOKENS * split.own.row_bytes;
    pool *p = r->own = xmalloc(sizeof *p);
    *p = (pool){.first_head = r->rank * n_heads / r->n_ranks,
                .config = {.backend = r->backend,
                           .store = {.base = xcalloc(N_LAYERS * N_PAGES, piece_bytes),
                                     .n_layers = N_LAYERS,
                                     .n_pages = N_PAGES,
                                     .layer_page_bytes = piece_bytes},
                           .split = split,
                           .host = "127.0.0.1",
                           .message_bytes = 1}};
    for (int page = 0; page < N_PAGES; page++)
        visit_page(p, page, r->n_ranks, page, true);
    if (counts->n_state_heads)
        add_state(p, r, counts->n_state_heads);
    error err;
    require((p->transfer = owner_transfer_open(r->courier, p->config, &err)), &err);
}

static void close_pool(test_rank *r, const void *unused)
{
    (void)unused;
    pool *p = r->own;
    owner_transfer_close(p->transfer);
    free(p->config.store.base);
    free(p);
}

static owner_transfer *transfers_of(const test_owner *o)
{
    return ((pool *)o->ranks[0].own)->transfer;
}

/* A leader cancels in its other ranks only while it takes events, so both must do that together. */
static void await_events(const test_owner *from, const test_owner *to, transfer_event events[2])
{
    owner_transfer *ends[] = {transfers_of(from), transfers_of(to)};
    struct pollfd fds[] = {{.fd = owner_transfer_fd(ends[0]), .events = POLLIN},
                           {.fd = owner_transfer_fd(ends[1]), .events = POLLIN}};
    while (fds[0].fd >= 0 || fds[1].fd >= 0) {
        assert_true(poll(fds, 2, PATIENCE_MS) > 0);
        for (int i = 0; i < 2; i++)
            if (fds[i].fd >= 0 && owner_transfer_take(ends[i], &events[i]))
                fds[i].fd = -1;
    }
}

static void start(const test_owner *from, const test_owner *to, uint64_t id, int n_expected)
{
    size_t length;
    const void *address = owner_transfer_address(transfers_of(to), &length);
    owner_transfer_expect(transfers_of(to), id, RECEIVED, n_expected, 0);
    owner_transfer_begin(transfers_of(from), id, to->n_ranks, address, length);
    owner_transfer_send(transfers_of(from), id, SENT, 1);
}

static void assert_moves(const test_owner *from, const test_owner *to, uint64_t id)
{
    transfer_event events[2] = {0};
    start(from, to, id, HALF);
    owner_transfer_send_last(transfers_of(from), id, SENT + 1, HALF - 1, 0, "record", sizeof "record");
    await_events(from, to, events);
    for (int i = 0; i < 2; i++)
        assert_ok(events[i].id == id && events[i].outcome == TRANSFER_DONE, events[i].cause);
    assert_string_equal(events[1].record, "record");
    free(events[1].record);
    for (int rank = 0; rank < to->n_ranks; rank++) {
        const pool *p = to->ranks[rank].own;
        for (int i = 0; i < HALF - p->config.state.n_pages; i++) {
            assert_true(visit_page(p, RECEIVED[i], from->n_ranks, SENT[i], false));
            assert_true(visit_page(p, SENT[i], to->n_ranks, SENT[i], false));
        }
        assert_true(visit_state(p, RECEIVED[HALF - 1], from->n_ranks, false));
    }
}

static void assert_ends_once_if_spoiled(const test_owner *from, const test_owner *to, uint64_t id)
{
    transfer_event events[2] = {0};
    start(from, to, id, 1);
    owner_transfer_send_last(transfers_of(from), id, SENT, 1, 0, NULL, 0);
    await_events(from, to, events);
    assert_true(events[0].outcome == TRANSFER_FAILED && events[1].outcome == TRANSFER_FAILED);

    start(from, to, id + 1, HALF);
    owner_transfer_cancel(transfers_of(to), id + 1);
    await_events(from, to, events);
    assert_true(events[0].id == id + 1 && events[0].outcome == TRANSFER_FAILED);
    assert_true(events[1].id == id + 1 && events[1].outcome != TRANSFER_DONE);
}

static void check_all_pairs(head_counts counts, const int sizes[3])
{
    test_owner owners[3];
    for (int i = 0; i < 3; i++) {
        owner_open(&owners[i], sizes[i]);
        owner_run(&owners[i], open_pool, &counts);
    }
    for (int pair = 0; pair < 9; pair++) {
        if (pair / 3 == pair % 3)
            continue;
        assert_ends_once_if_spoiled(&owners[pair / 3], &owners[pair % 3], 3 * pair);
        assert_moves(&owners[pair / 3], &owners[pair % 3], 3 * pair + 2);
    }
    for (int i = 0; i < 3; i++)
        owner_close(&owners[i], close_pool);
}

static void heads_are_shared_out_anew_between_any_sizes(void **state)
{
    (void)state;
    check_all_pairs((head_counts){.n_kv_heads = 6}, (int[]){1, 2, 3});
}

static void ranks_with_the_same_heads_each_get_them_and_their_own_state(void **state)
{
    (void)state;
    check_all_pairs((head_counts){.n_kv_heads = 2, .n_state_heads = 4}, (int[]){1, 2, 4});
}

int main(void)
{
    error err;
    unsetenv("BATON_TEST_BACKENDS"); /* These pools are in host memory. */
    require(transfer_prepare(&(transfer_config){.host = "127.0.0.1"}, (char[TRANSFER_NAME_SIZE]){0}, &err),
            &err);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heads_are_shared_out_anew_between_any_sizes),
        cmocka_unit_test(ranks_with_the_same_heads_each_get_them_and_their_own_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
