/* One worker of either role, whose prompt lies on a disk that is quick, slow or hung. Time is made up. */
#include "base/macros.h"
#include "decode/scheduler.h"
#include "prefill/scheduler.h"
#include "tests/unit/unit.h"

enum { PROMPT_PAGES = 256, N_PROMPT = PROMPT_PAGES * PAGE_TOKENS + 40, CHUNK_TOKENS = 2048 };
enum { N_SLOTS = 64, ORDER_PAGES = 2, DEADLINE_MS = 60000 };

static const double TOKEN_MS = 0.125, COLD_MS = TOKEN_MS * N_PROMPT, QUICK_PAGE_MS = 1;

typedef struct {
    const role_type *role;
    int n_state_pages;
    sliding_rule sliding;
    int n_other_pages; /* in its pool, for other requests */
} worker_kind;

static const worker_kind KINDS[] = {
    {.role = &DECODE_ROLE},
    {.role = &DECODE_ROLE, .n_state_pages = 3},
    {.role = &DECODE_ROLE, .sliding = {.n_parts = 2, .reach = 2}},
    {.role = &PREFILL_ROLE},
    {.role = &PREFILL_ROLE, .n_state_pages = 3},
    {.role = &PREFILL_ROLE, .sliding = {.n_parts = 2, .reach = 2}},
};

typedef struct {
    double page_ms; /* to read one; 0 for no disk */
    int n_answers;  /* to reads, after which it hangs */
    double load_ms; /* of an order, from host memory to the pool */
} disk_kind;

typedef struct {
    double due_ms;
    order_result result;
} answer;

typedef struct {
    double prompt_ms;
    int n_cached, n_computed;
    uint64_t n_preemptions;
} outcome;

static digest_vec files;

static struct {
    role *role;
    disk_kind disk;
    VEC(answer) answers;
    double now_ms, lane_free_ms[N_LANES];
    step step;
    step_timing timing;
    outcome outcome;
    bool is_received; /* the decode worker has left the prompt to another */
} rig;

static void take_order(void *storage, tier_lane lane, const tier_order *order)
{
    (void)storage;
    for (int i = 0; i < order->n_items && order->kind == ORDER_WRITE; i++)
        vec_push(&files, order->items[i].key);
    if (order->kind == ORDER_READ && rig.disk.n_answers-- <= 0)
        return;
    double busy_ms = order->kind == ORDER_READ   ? order->n_items * rig.disk.page_ms * N_READ_LANES
                     : order->kind == ORDER_LOAD ? rig.disk.load_ms
                                                 : 0;
    rig.lane_free_ms[lane] = MAX(rig.lane_free_ms[lane], rig.now_ms) + busy_ms;
    vec_push(&rig.answers, (answer){.due_ms = rig.lane_free_ms[lane],
                                    .result = {.lane = lane, .n_done = order->n_items, .busy_ms = busy_ms}});
}

static void deliver(void)
{
    for (size_t i = 0; i < rig.answers.count;) {
        answer next = rig.answers.items[i];
        if (next.due_ms > rig.now_ms) {
            i++;
            continue;
        }
        vec_remove(&rig.answers, i);
        tiers_on_result(rig.role->setup.tiers, &next.result);
    }
}

static void rest(void)
{
    double wake_ms = rig.now_ms + tiers_tick_ms(rig.role->setup.tiers);
    for (size_t i = 0; i < rig.answers.count; i++)
        wake_ms = MIN(wake_ms, rig.answers.items[i].due_ms);
    rig.now_ms = MAX(rig.now_ms, wake_ms);
}

static void settle(void)
{
    for (int i = 0; i < 4 * PROMPT_PAGES; i++) {
        tiers_tend(rig.role->setup.tiers, (int64_t)rig.now_ms);
        deliver();
    }
}

static void send_message(void *links, uint32_t link, Wire__ToRouter *message)
{
    (void)links, (void)link;
    assert_int_not_equal(message->body_case, WIRE__TO_ROUTER__BODY_FAILED);
}

static void expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    (void)t, (void)id, (void)pages, (void)n_pages, (void)n_sliding;
    rig.is_received = true;
}

static void begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address, size_t length)
{
    (void)t, (void)id, (void)peer, (void)address, (void)length;
}

static void send_pages(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    (void)t, (void)id, (void)pages, (void)n_pages;
}

static void send_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                      const void *record, size_t record_bytes)
{
    (void)t, (void)id, (void)pages, (void)n_pages, (void)n_sliding, (void)record, (void)record_bytes;
}

/* Its pool holds the prompt once, with room for a chunk's window or a snapshot. */
static void open_rig(const worker_kind *kind, disk_kind disk)
{
    memset(&rig, 0, sizeof rig);
    rig.disk = disk;
    page_pool *pool =
        page_pool_create(sliding_pages_for(kind->sliding, N_PROMPT) + 3 * kind->n_state_pages +
                         kind->sliding.n_parts * CHUNK_TOKENS / PAGE_TOKENS + kind->n_other_pages);
    tiers *below = tiers_create(&(tiers_setup){.pool = pool,
                                               .n_host_pages = N_SLOTS,
                                               .n_disk_pages = disk.page_ms > 0 ? 4 * PROMPT_PAGES : 0,
                                               .n_growth_pages = N_SLOTS,
                                               .n_copy_pages = 8,
                                               .n_disk_copy_pages = ORDER_PAGES,
                                               .order = take_order});
    rig.role = kind->role->create(&(role_setup){
        .io = {.send = send_message,
               .expect = expect,
               .begin = begin,
               .send_pages = send_pages,
               .send_last = send_last},
        .pool = pool,
        .tiers = below,
        .rules = {.width = 8,
                  .vocab = 2,
                  .max_context = 2 * N_PROMPT,
                  .prefix_cache = true,
                  .n_state_pages = kind->n_state_pages,
                  .sliding = kind->sliding},
        .limits = {.max_chunks = 4,
                   .max_prompt_tokens = CHUNK_TOKENS,
                   .max_groups = 4,
                   .max_drawing_rows = 4,
                   .max_context = 2 * N_PROMPT},
        .timing = &rig.timing,
    });
    for (size_t i = 0; i < files.count && disk.page_ms > 0; i++)
        tiers_on_disk_change(below, &files.items[i], true);
    settle();
}

static void close_rig(void)
{
    role_setup setup = rig.role->setup;
    rig.role->type->free(rig.role);
    while (tiers_use_pool(setup.tiers) && rig.answers.count) {
        tiers_on_result(setup.tiers, &rig.answers.items[0].result);
        vec_remove(&rig.answers, 0);
    }
    error err;
    assert_ok(page_pool_audit(setup.pool, &err), err);
    tiers_free(setup.tiers);
    page_pool_free(setup.pool);
    step_free(&rig.step);
    vec_free(&rig.answers);
}

/* Each role ignores the other's message. */
static void ask(uint64_t id, int n_prompt, uint32_t local_limit)
{
    static int32_t tokens[N_PROMPT];
    digest root = {0};
    Wire__Sampling sampling = WIRE__SAMPLING__INIT;
    sampling.max_tokens = N_PROMPT;
    sampling.top_p = sampling.repetition_penalty = 1;
    sampling.top_logprobs = -1;
    Wire__Generate generate = WIRE__GENERATE__INIT;
    Wire__Prefill prefill = WIRE__PREFILL__INIT;
    generate.id = prefill.id = id;
    generate.prompt = prefill.prompt = tokens;
    generate.n_prompt = prefill.n_prompt = n_prompt;
    generate.key_root = prefill.key_root = (ProtobufCBinaryData){sizeof root, root.bytes};
    generate.sampling = &sampling;
    generate.local_limit = local_limit;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_GENERATE;
    message.generate = &generate;
    role_on_message(rig.role, &message, 0);
    message.body_case = WIRE__TO_WORKER__BODY_PREFILL;
    message.prefill = &prefill;
    role_on_message(rig.role, &message, 0);
}

static void take_turn(void)
{
    static const int32_t SAMPLED[MAX_GROUP_ROWS];
    static const token_scores SCORES[MAX_GROUP_ROWS] = {{.finite = true}};
    deliver();
    step_clear(&rig.step);
    rig.role->type->plan(rig.role, &rig.step, (int64_t)rig.now_ms);
    if (rig.is_received)
        return;
    if (step_is_empty(&rig.step)) {
        rest();
        return;
    }
    rig.outcome.n_computed += step_count_tokens(&rig.step.chunks);
    rig.now_ms += rig.step.elapsed_ms =
        TOKEN_MS * (step_count_tokens(&rig.step.chunks) + step_decode_rows(&rig.step));
    for (size_t i = 0; i < rig.step.groups.count; i++) {
        rig.step.groups.items[i].sampled = SAMPLED;
        rig.step.groups.items[i].scores = SCORES;
    }
    step_timing_observe(&rig.timing, &rig.step);
    rig.role->type->commit(rig.role, &rig.step);
}

static outcome run_prompt(const worker_kind *kind, disk_kind disk, uint32_t local_limit)
{
    open_rig(kind, disk);
    ask(1, N_PROMPT, local_limit);
    if (kind->n_other_pages)
        ask(2, 1, UINT32_MAX);
    const sequence *seq = roster_find(&rig.role->requests, 1);
    while (seq->n_computed < N_PROMPT && !rig.is_received && rig.now_ms < DEADLINE_MS)
        take_turn();
    rig.outcome.prompt_ms = rig.now_ms;
    rig.outcome.n_cached = seq->n_cached;
    rig.outcome.n_preemptions = rig.role->n_preemptions;
    settle();
    close_rig();
    return rig.outcome;
}

/* After an earlier worker has written the prompt. */
static outcome run_again(const worker_kind *kind, disk_kind disk, uint32_t local_limit)
{
    run_prompt(kind, (disk_kind){.page_ms = QUICK_PAGE_MS}, UINT32_MAX);
    assert_true(files.count >= PROMPT_PAGES);
    outcome again = run_prompt(kind, disk, local_limit);
    vec_free(&files);
    return again;
}

static void a_prompt_takes_as_long_with_a_hung_disk_as_with_none(void **state)
{
    (void)state;
    for (const worker_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        outcome hung = run_again(kind, (disk_kind){.page_ms = QUICK_PAGE_MS}, UINT32_MAX);
        assert_float_equal(hung.prompt_ms, run_prompt(kind, (disk_kind){0}, UINT32_MAX).prompt_ms, 0);
        assert_int_equal(hung.n_cached, 0);
    }
}

static void a_quick_disk_gives_the_whole_hit_at_its_own_rate_for_one_short_chunk(void **state)
{
    (void)state;
    for (const worker_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        outcome quick = run_again(kind, (disk_kind){.page_ms = QUICK_PAGE_MS, .n_answers = INT32_MAX}, 128);
        assert_int_equal(quick.n_cached, PROMPT_PAGES * PAGE_TOKENS);
        assert_true(quick.prompt_ms < 1.1 * PROMPT_PAGES * QUICK_PAGE_MS);
        assert_in_range(quick.n_computed, 1, CHUNK_TOKENS / 4);
    }
}

static void a_disk_that_is_slower_than_computing_delays_nothing(void **state)
{
    (void)state;
    for (const worker_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        outcome slow = run_again(kind, (disk_kind){.page_ms = 40, .n_answers = INT32_MAX}, UINT32_MAX);
        disk_kind nearly = {.page_ms = 1.3 * PAGE_TOKENS * TOKEN_MS, .n_answers = INT32_MAX};
        assert_true(slow.prompt_ms <= COLD_MS && run_again(kind, nearly, UINT32_MAX).prompt_ms <= COLD_MS);
    }
}

/* Without the snapshot or the window, which come last, the pages that were read are of no use. */
static void a_disk_that_hangs_halfway_costs_at_most_the_time_that_it_was_read(void **state)
{
    (void)state;
    enum { N_READ = PROMPT_PAGES / 2, LATE_MS = 30 };
    for (const worker_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        disk_kind disk = {.page_ms = QUICK_PAGE_MS, .n_answers = N_READ / ORDER_PAGES};
        outcome half = run_again(kind, disk, UINT32_MAX);
        assert_true(half.prompt_ms <= TOKEN_MS * half.n_computed + N_READ * QUICK_PAGE_MS + LATE_MS);
        assert_int_equal(half.n_cached + half.n_computed, N_PROMPT);
        assert_true(kind->n_state_pages || kind->sliding.n_parts || half.prompt_ms < 0.7 * COLD_MS);
    }
}

/* The fetch ends while some of them are being loaded, and the reply meanwhile grows into the others. */
static void a_prompt_gets_back_the_pages_that_it_lent_to_its_fetch(void **state)
{
    (void)state;
    worker_kind shared = {.role = &DECODE_ROLE, .n_other_pages = 8};
    disk_kind disk = {.page_ms = QUICK_PAGE_MS, .n_answers = 20, .load_ms = 100};
    outcome crowded = run_again(&shared, disk, UINT32_MAX);
    assert_true(crowded.n_preemptions && crowded.prompt_ms < DEADLINE_MS);
    assert_true(run_again(&(worker_kind){.role = &PREFILL_ROLE}, disk, 0).prompt_ms < DEADLINE_MS);
}

static void a_prompt_that_another_worker_computes_does_not_wait_for_the_disk(void **state)
{
    (void)state;
    outcome remote = run_again(KINDS, (disk_kind){.page_ms = QUICK_PAGE_MS}, 0);
    assert_true(rig.is_received && remote.prompt_ms == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_takes_as_long_with_a_hung_disk_as_with_none),
        cmocka_unit_test(a_quick_disk_gives_the_whole_hit_at_its_own_rate_for_one_short_chunk),
        cmocka_unit_test(a_disk_that_is_slower_than_computing_delays_nothing),
        cmocka_unit_test(a_disk_that_hangs_halfway_costs_at_most_the_time_that_it_was_read),
        cmocka_unit_test(a_prompt_gets_back_the_pages_that_it_lent_to_its_fetch),
        cmocka_unit_test(a_prompt_that_another_worker_computes_does_not_wait_for_the_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
