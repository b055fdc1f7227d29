/* The decode role's steps, on a made-up device whose times are not linear in a step's size. */
#include "decode/reply.h"
#include "decode/scheduler.h"
#include "tests/unit/unit.h"

enum { VOCAB = 50000, N_PAGES = 4096, MAX_GROUPS = 64, MAX_STALL_MS = 25, LONG_PROMPT = 32768 };

typedef struct {
    role *role;
    step step;
    step_timing timing;
    double now_ms, longest_ms; /* of the steps that drew for a running reply */
    double floor_ms;           /* of reading the weights */
    uint64_t n_asked;
} rig;

static void ignore_message(void *links, uint32_t link, Wire__ToRouter *message)
{
    (void)links, (void)link;
    assert_int_not_equal(message->body_case, WIRE__TO_ROUTER__BODY_FAILED);
}

static void open_rig(rig *r, int n_pages)
{
    *r = (rig){.floor_ms = 5.5};
    r->role = DECODE_ROLE.create(&(role_setup){
        .io = {.send = ignore_message},
        .pool = page_pool_create(n_pages),
        .rules = {.width = 8, .vocab = VOCAB, .max_context = 2 * LONG_PROMPT},
        .limits = {.max_chunks = 256,
                   .max_prompt_tokens = 4096,
                   .max_groups = MAX_GROUPS,
                   .max_drawing_rows = MAX_GROUPS,
                   .max_replay_rows = 1536,
                   .max_context = 2 * LONG_PROMPT},
        .max_stall_ms = MAX_STALL_MS,
        .timing = &r->timing,
    });
}

static void close_rig(rig *r)
{
    page_pool *pool = r->role->setup.pool;
    DECODE_ROLE.free(r->role);
    page_pool_free(pool);
    step_free(&r->step);
}

typedef struct {
    int n_prompt, n_generated, max_tokens;
    bool streamed;
    float presence;
} request;

static reply *ask(rig *r, request wanted)
{
    static int32_t tokens[LONG_PROMPT];
    for (int i = 0; i < LONG_PROMPT; i++)
        tokens[i] = i;
    Wire__Sampling sampling = WIRE__SAMPLING__INIT;
    sampling.max_tokens = wanted.max_tokens ? wanted.max_tokens : LONG_PROMPT;
    sampling.top_p = sampling.repetition_penalty = 1;
    sampling.presence_penalty = wanted.presence;
    sampling.top_logprobs = -1;
    digest root = {0};
    Wire__Generate generate = WIRE__GENERATE__INIT;
    generate.id = ++r->n_asked;
    generate.prompt = generate.generated = tokens;
    generate.n_prompt = wanted.n_prompt;
    generate.n_generated = wanted.n_generated;
    generate.sampling = &sampling;
    generate.key_root = (ProtobufCBinaryData){sizeof root, root.bytes};
    generate.local_limit = UINT32_MAX;
    generate.streamed = wanted.streamed;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_GENERATE;
    message.generate = &generate;
    role_on_message(r->role, &message, (int64_t)r->now_ms);
    return (reply *)roster_find(&r->role->requests, generate.id);
}

/* Products are bound by the weights or by arithmetic, whichever is slower. */
static double device_ms(const rig *r)
{
    double terms[N_STEP_TERMS];
    step_timing_terms(&r->step, terms);
    if (r->step.starting)
        return 0.5;
    const step *s = &r->step;
    double n_rows = terms[TERM_TOKEN] + step_decode_rows(s);
    double n_replayed_keys = 0;
    for (size_t i = 0; i < s->replays.count; i++) {
        step_chunk replay = s->replays.items[i];
        n_replayed_keys += (replay.first_position + replay.n_tokens / 2.0) * replay.n_tokens / MAX_GROUP_ROWS;
    }
    return MAX(r->floor_ms, 0.021 * n_rows) + 1e-6 * terms[TERM_ATTENDED] + 5e-5 * terms[TERM_CONTEXT] +
           2e-5 * n_replayed_keys + 1e-6 * r->role->setup.limits.prefix_rows * terms[TERM_PREFIX];
}

static void run_step(rig *r)
{
    static const int32_t SAMPLED[MAX_GROUP_ROWS] = {7};
    static const token_scores SCORES[MAX_GROUP_ROWS] = {{.finite = true}};
    step *s = &r->step;
    step_clear(s);
    DECODE_ROLE.plan(r->role, s, (int64_t)r->now_ms);
    assert_false(step_is_empty(s));
    for (size_t i = 0; i < s->groups.count; i++) {
        s->groups.items[i].sampled = SAMPLED;
        s->groups.items[i].scores = SCORES;
    }
    double elapsed_ms = s->elapsed_ms = device_ms(r);
    r->now_ms += elapsed_ms;
    r->longest_ms = MAX(r->longest_ms, s->groups.count ? elapsed_ms : 0);
    step_timing_observe(&r->timing, s);
    DECODE_ROLE.commit(r->role, s);
}

/* Returns how long it took. */
static double run_until_drawn(rig *r, const reply *awaited)
{
    double start_ms = r->now_ms;
    for (size_t n_tokens = awaited->seq.tokens.count; awaited->seq.tokens.count == n_tokens;)
        run_step(r);
    return r->now_ms - start_ms;
}

static double long_prompt_ms(rig *r, bool beside_stream)
{
    const reply *running = ask(r, (request){.n_prompt = 20, .streamed = beside_stream});
    for (int i = 0; i < 50; i++)
        run_until_drawn(r, running);
    return run_until_drawn(r, ask(r, (request){.n_prompt = LONG_PROMPT}));
}

static void a_stream_keeps_going_beside_a_long_prompt_at_little_cost(void **state)
{
    (void)state;
    rig paced, whole;
    open_rig(&paced, N_PAGES);
    open_rig(&whole, N_PAGES);
    double paced_ms = long_prompt_ms(&paced, true), whole_ms = long_prompt_ms(&whole, false);
    assert_true(paced.longest_ms <= MAX_STALL_MS && whole.longest_ms > 4 * MAX_STALL_MS);
    assert_true(paced_ms < 1.05 * whole_ms);
    close_rig(&paced);
    close_rig(&whole);
}

static void a_prefix_that_takes_longer_than_the_limit_leaves_half_of_each_step_to_new_tokens(void **state)
{
    (void)state;
    enum { PREFIX_ROWS = 3000 };
    rig paced, whole;
    open_rig(&paced, N_PAGES);
    open_rig(&whole, N_PAGES);
    paced.role->setup.limits.prefix_rows = whole.role->setup.limits.prefix_rows = PREFIX_ROWS;
    assert_true(long_prompt_ms(&paced, true) < 1.3 * long_prompt_ms(&whole, false));
    assert_true(paced.longest_ms < 2.5e-6 * PREFIX_ROWS * LONG_PROMPT);
    close_rig(&paced);
    close_rig(&whole);
}

static void the_streams_of_other_owners_in_its_group_count_too(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, N_PAGES);
    r.role->is_beside_streams = true;
    long_prompt_ms(&r, false);
    assert_true(r.longest_ms <= MAX_STALL_MS && !r.role->has_streams);
    close_rig(&r);
}

static void a_pause_of_the_device_shrinks_only_the_next_few_steps(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, N_PAGES);
    run_until_drawn(&r, ask(&r, (request){.n_prompt = 20, .streamed = true}));
    ask(&r, (request){.n_prompt = LONG_PROMPT});
    for (int i = 0; i < 8; i++) {
        r.floor_ms = i == 4 ? 1000 : 5.5;
        run_step(&r);
    }
    assert_true(r.step.elapsed_ms > 0.6 * MAX_STALL_MS && r.step.elapsed_ms <= MAX_STALL_MS);
    close_rig(&r);
}

static void streams_that_are_slower_than_the_limit_leave_room_for_prompts(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, N_PAGES);
    r.floor_ms = 2 * MAX_STALL_MS;
    assert_true(long_prompt_ms(&r, true) < 2500); /* The smallest chunks would take 7 s. */
    assert_true(r.longest_ms < 2.2 * r.floor_ms);
    close_rig(&r);
}

static void replays_fill_steps_and_keep_to_twice_the_limit(void **state)
{
    (void)state;
    enum { N_EACH = MAX_GROUPS / 2, N_GENERATED = 1200 };
    rig r;
    open_rig(&r, N_PAGES);
    const reply *last = NULL;
    for (int i = 0; i < N_EACH; i++)
        last = ask(&r, (request){.n_prompt = 20, .streamed = true});
    for (int i = 0; i < N_GENERATED; i++)
        run_until_drawn(&r, last);
    for (int i = 0; i < N_EACH; i++)
        last = ask(&r, (request){.n_prompt = 20, .n_generated = N_GENERATED, .streamed = true});
    double pause_ms = run_until_drawn(&r, last), least_ms = 0.021 * N_EACH * N_GENERATED;
    assert_true(pause_ms < 1.6 * least_ms && r.longest_ms <= 2 * MAX_STALL_MS);
    close_rig(&r);
}

static void penalties_cost_a_step_one_token_for_each_reply_however_long(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, MAX_GROUPS * (LONG_PROMPT / PAGE_TOKENS + 4));
    const reply *last = NULL;
    for (int i = 0; i < MAX_GROUPS; i++)
        last = ask(&r, (request){.n_prompt = 1, .n_generated = LONG_PROMPT - 9000, .presence = 1});
    run_until_drawn(&r, last);
    step_clear(&r.step);
    DECODE_ROLE.plan(r.role, &r.step, (int64_t)r.now_ms);
    assert_true(r.step.groups.count == MAX_GROUPS && r.step.tallies.count == MAX_GROUPS &&
                !r.step.edits.count);
    uint64_t histories = 0;
    for (const step_tally *tally = r.step.tallies.items; tally < r.step.tallies.items + MAX_GROUPS; tally++) {
        assert_int_equal(tally->n_tokens, 1);
        histories |= (uint64_t)1 << tally->history;
    }
    assert_true(histories == UINT64_MAX);
    close_rig(&r);
}

static void a_preempted_reply_gives_up_its_history_and_tallies_it_again(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, 2 * MAX_GROUPS);
    for (int i = 0; i < 3 * MAX_GROUPS; i++)
        ask(&r, (request){.n_prompt = 1, .max_tokens = 3 * PAGE_TOKENS, .presence = 1});
    uint64_t owners[MAX_GROUPS] = {0};
    while (r.role->requests.ranked.count) {
        run_step(&r);
        for (size_t i = 0; i < r.step.tallies.count; i++) {
            const step_tally *tally = &r.step.tallies.items[i];
            assert_in_range(tally->history, 0, MAX_GROUPS - 1);
            assert_true(tally->first_position == 0 || owners[tally->history] == tally->id);
            owners[tally->history] = tally->id;
        }
    }
    assert_true(r.role->n_preemptions > 0);
    close_rig(&r);
}

/* Two streams with a long prompt ranked between them. Another holder, such as a loan, keeps the prompt's
 * window from coming free, and the pool has nothing else. */
static void a_prompt_that_lacks_a_window_preempts_only_the_replies_below_it(void **state)
{
    (void)state;
    rig r;
    open_rig(&r, N_PAGES);
    r.role->setup.rules.sliding = (sliding_rule){.n_parts = 2, .reach = 1};
    r.role->setup.limits.max_prompt_tokens = PAGE_TOKENS;
    page_pool *pool = r.role->setup.pool;
    const reply *above = ask(&r, (request){.n_prompt = 1}),
                *prompt = ask(&r, (request){.n_prompt = 8 * PAGE_TOKENS});
    const reply *below = ask(&r, (request){.n_prompt = 1});
    run_until_drawn(&r, below);
    page_vec kept = {0};
    vec_append(&kept, prompt->seq.sliding.pages.items, prompt->seq.sliding.pages.count);
    for (size_t i = 0; i < kept.count; i++)
        page_pool_hold(pool, kept.items[i]);
    assert_true(page_pool_extend(pool, &kept, page_pool_available(pool)));

    for (int i = 0; i < 16; i++)
        run_step(&r);
    assert_int_equal(below->state, REPLY_WAITING);
    assert_int_equal(above->state, REPLY_RUNNING);
    assert_int_equal(prompt->seq.n_computed, 4 * PAGE_TOKENS);
    assert_int_equal(r.role->n_preemptions, 1);

    page_pool_release_all(pool, &kept);
    vec_free(&kept);
    run_until_drawn(&r, prompt);
    run_until_drawn(&r, below);
    close_rig(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_keeps_going_beside_a_long_prompt_at_little_cost),
        cmocka_unit_test(a_prefix_that_takes_longer_than_the_limit_leaves_half_of_each_step_to_new_tokens),
        cmocka_unit_test(the_streams_of_other_owners_in_its_group_count_too),
        cmocka_unit_test(a_pause_of_the_device_shrinks_only_the_next_few_steps),
        cmocka_unit_test(streams_that_are_slower_than_the_limit_leave_room_for_prompts),
        cmocka_unit_test(replays_fill_steps_and_keep_to_twice_the_limit),
        cmocka_unit_test(penalties_cost_a_step_one_token_for_each_reply_however_long),
        cmocka_unit_test(a_preempted_reply_gives_up_its_history_and_tallies_it_again),
        cmocka_unit_test(a_prompt_that_lacks_a_window_preempts_only_the_replies_below_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
