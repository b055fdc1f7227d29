/* The shipping prefill and decode roles under seeded traffic, with small pools, slow and failing transfers,
 * cancellations and resumed replies. BATON_SEED=N replays one seed. */
#include "base/buf.h"
#include "base/macros.h"
#include "decode/scheduler.h"
#include "prefill/scheduler.h"
#include "tests/simulation/toy_model.h"
#include "tests/unit/unit.h"

enum { N_SEEDS = 400, N_CLIENTS = 12, N_SIDES = 2, MAX_ROUNDS = 200000, MAX_PROMPT = 260, MAX_REPLY = 150 };
typedef enum { PREFILL, DECODE } side;

/* One end of a transfer. It may touch its pages until its event is delivered. */
typedef struct {
    bool open, cancelled;
    VEC(int32_t) pages;
} transfer_end;

typedef struct {
    uint64_t id; /* of the attempt; 0 between attempts */
    transfer_end ends[N_SIDES];
    size_t n_moved;
    buf record;
    bool reserved, prefill_due, failed, done;
    uint32_t held_pages, n_prompt, max_tokens, local_limit;
    token_vec wanted; /* the prompt, then the right reply */
    size_t n_received;
} client;

typedef struct {
    role *role;
    toy_model model;
    step step;
} worker;

static struct {
    uint64_t random, next_id;
    int64_t now_ms;
    worker workers[N_SIDES];
    client clients[N_CLIENTS];
    struct {
        uint64_t preemptions, accepted, rejected, cached, resumed, handoffs;
    } seen;
} world;

static uint32_t below(uint32_t bound)
{
    return random_below(&world.random, bound);
}

static client *client_of(uint64_t id)
{
    for (client *c = world.clients; c < world.clients + N_CLIENTS; c++)
        if (c->id == id)
            return c;
    check_failed("a message names a live attempt", __FILE__, __LINE__);
}

/* The `transfer` that a role is given is only a tag for its side. */
static transfer_end *end_of(const transfer *t, uint64_t id)
{
    return &client_of(id)->ends[(const worker *)t - world.workers];
}

static void on_expect(transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    end_of(t, id)->open = true;
    vec_append(&end_of(t, id)->pages, pages, n_pages);
}

static void on_begin(transfer *t, uint64_t id, uint64_t peer, const void *address, size_t length)
{
    (void)peer, (void)address, (void)length;
    end_of(t, id)->open = true;
}

static void on_send_last(transfer *t, uint64_t id, const int32_t *pages, int n_pages, const void *record,
                         size_t bytes)
{
    on_expect(t, id, pages, n_pages);
    buf_append(&client_of(id)->record, record, bytes);
}

static void on_cancel(transfer *t, uint64_t id)
{
    end_of(t, id)->cancelled = true;
}

static void take_output(const Wire__Output *output)
{
    client *c = client_of(output->id);
    assert_true(c->reserved && !c->done);
    assert_int_equal(output->first_index, c->n_received);
    assert_in_range(c->n_received + output->n_tokens, 1, c->max_tokens);
    assert_memory_equal(output->tokens, c->wanted.items + c->n_prompt + c->n_received,
                        output->n_tokens * sizeof(int32_t));
    c->n_received += output->n_tokens;
    c->done = output->finish != WIRE__FINISH__FINISH_NONE;
    assert_int_equal(c->done, c->n_received == c->max_tokens);
    world.seen.accepted += output->accepted_drafts;
    world.seen.rejected += output->rejected_drafts;
    world.seen.cached += output->cached_tokens;
}

static void on_send(void *links, uint32_t link, Wire__ToRouter *message)
{
    (void)links, (void)link;
    if (message->body_case == WIRE__TO_ROUTER__BODY_RESERVED) {
        client *c = client_of(message->reserved->id);
        assert_false(c->reserved);
        c->reserved = true;
        c->prefill_due = !message->reserved->local;
        c->held_pages = message->reserved->held_pages;
    } else if (message->body_case == WIRE__TO_ROUTER__BODY_FAILED) {
        assert_true(message->failed->retry);
        client_of(message->failed->id)->failed = true;
    } else if (message->body_case == WIRE__TO_ROUTER__BODY_OUTPUTS) {
        for (size_t i = 0; i < message->outputs->n_outputs; i++)
            take_output(message->outputs->outputs[i]);
    }
}

static void open_worker(side which, const role_type *type, int n_drafts)
{
    worker *w = &world.workers[which];
    int n_pages = CEIL_DIV(MAX_PROMPT + MAX_REPLY, PAGE_TOKENS) + (int)below(12), chunk = 1 + (int)below(200);
    w->model.pages = xcalloc(n_pages, sizeof *w->model.pages);
    w->role = type->create(&(role_setup){
        .io = {.send = on_send,
               .transfer = (transfer *)w,
               .expect = on_expect,
               .begin = on_begin,
               .send_pages = on_expect,
               .send_last = on_send_last,
               .cancel = on_cancel},
        .pool = page_pool_create(n_pages),
        .rules = {.width = TOY_WIDTH,
                  .vocab = TOY_VOCAB,
                  .max_context = MAX_PROMPT + MAX_REPLY,
                  .prefix_cache = below(4) > 0,
                  .drafting = n_drafts > 0},
        .limits = {.max_chunks = 1 + (int)below(4),
                   .max_prompt_tokens = chunk,
                   .max_groups = 1 + (int)below(N_CLIENTS),
                   .drafting = n_drafts > 0,
                   .min_drafts = below(2) ? n_drafts : 0,
                   .max_drafts = n_drafts},
        .costs = {0.1f, 0.1f},
    });
}

static void close_worker(worker *w)
{
    page_pool *pool = w->role->setup.pool;
    assert_int_equal(w->role->requests.ranked.count, 0);
    assert_int_equal(page_pool_counts(pool).held, 0);
    world.seen.preemptions += w->role->n_preemptions;
    w->role->type->free(w->role);
    page_pool_free(pool);
    step_free(&w->step);
    free(w->model.pages);
    vec_free(&w->model.sampled);
}

/* Prompts share a prefix, and part from it at or beside a page edge. */
static void make_client(client *c)
{
    uint32_t fork = PAGE_TOKENS * (1 + below(4)) - 1 + below(3);
    *c = (client){.n_prompt = 1 + below(MAX_PROMPT), .max_tokens = 1 + below(MAX_REPLY)};
    c->local_limit = below(2) ? 0 : below(MAX_PROMPT);
    for (uint32_t i = 0; i < c->n_prompt; i++)
        vec_push(&c->wanted, (int32_t)(i < fork ? i % TOY_VOCAB : below(TOY_VOCAB)));
    toy_generate(&c->wanted, c - world.clients, (int)c->max_tokens);
}

static void tell(side which, Wire__ToWorker message)
{
    role_on_message(world.workers[which].role, &message, world.now_ms);
}

static digest root;

static void begin_attempt(client *c)
{
    Wire__Sampling sampling = WIRE__SAMPLING__INIT;
    sampling.seed = c - world.clients;
    sampling.top_p = sampling.repetition_penalty = 1;
    sampling.top_logprobs = -1;
    sampling.max_tokens = c->max_tokens;
    Wire__Generate generate = WIRE__GENERATE__INIT;
    generate.id = c->id = ++world.next_id;
    generate.prompt = c->wanted.items;
    generate.n_prompt = c->n_prompt;
    generate.generated = c->wanted.items + c->n_prompt;
    generate.n_generated = c->n_received;
    generate.sampling = &sampling;
    generate.key_root = (ProtobufCBinaryData){sizeof root, root.bytes};
    generate.local_limit = c->local_limit;
    generate.priority = below(3);
    world.seen.resumed += c->n_received > 0;
    tell(DECODE, (Wire__ToWorker){.body_case = WIRE__TO_WORKER__BODY_GENERATE, .generate = &generate});
}

static void ask_prefill(client *c)
{
    Wire__Prefill prefill = WIRE__PREFILL__INIT;
    prefill.id = c->id;
    prefill.prompt = c->wanted.items;
    prefill.n_prompt = c->n_prompt;
    prefill.key_root = (ProtobufCBinaryData){sizeof root, root.bytes};
    prefill.held_pages = c->held_pages;
    c->prefill_due = false;
    tell(PREFILL, (Wire__ToWorker){.body_case = WIRE__TO_WORKER__BODY_PREFILL, .prefill = &prefill});
}

static void end_transfer(client *c, side which, transfer_outcome outcome)
{
    c->ends[which].open = false;
    role_on_transfer(world.workers[which].role, &(transfer_event){.id = c->id,
                                                                  .outcome = outcome,
                                                                  .record = c->record.data,
                                                                  .record_bytes = c->record.length});
}

/* Pages keep moving after a cancellation, until the event says that they have stopped. */
static void move_transfer(client *c)
{
    transfer_end *from = &c->ends[PREFILL], *to = &c->ends[DECODE];
    if (from->open && to->open && c->n_moved < from->pages.count) {
        CHECK(c->n_moved < to->pages.count);
        world.workers[DECODE].model.pages[to->pages.items[c->n_moved]] =
            world.workers[PREFILL].model.pages[from->pages.items[c->n_moved]];
        c->n_moved++;
    } else if (from->open && to->open && c->record.length) {
        assert_int_equal(c->n_moved, to->pages.count);
        world.seen.handoffs++;
        end_transfer(c, DECODE, TRANSFER_DONE);
        end_transfer(c, PREFILL, TRANSFER_DONE);
    }
    for (side which = PREFILL; which <= DECODE; which++)
        if (c->ends[which].open && below(c->ends[which].cancelled ? 4 : 2000) == 0)
            end_transfer(c, which, c->ends[which].cancelled ? TRANSFER_CANCELLED : TRANSFER_FAILED);
}

static void end_attempt(client *c)
{
    Wire__Cancel cancel = WIRE__CANCEL__INIT;
    cancel.id = c->id;
    c->failed = true;
    for (side which = PREFILL; which <= DECODE; which++)
        tell(which, (Wire__ToWorker){.body_case = WIRE__TO_WORKER__BODY_CANCEL, .cancel = &cancel});
    if (c->ends[PREFILL].open || c->ends[DECODE].open)
        return;
    for (side which = PREFILL; which <= DECODE; which++) {
        vec_free(&c->ends[which].pages);
        c->ends[which].cancelled = false;
    }
    buf_free(&c->record);
    c->id = c->n_moved = 0;
    c->reserved = c->prefill_due = c->failed = false;
}

/* False once the client has its whole reply. */
static bool serve_client(client *c)
{
    if (!c->id) {
        if (!c->done && below(20) == 0)
            begin_attempt(c);
        return !c->done;
    }
    if (c->failed || c->done || below(1500) == 0)
        end_attempt(c);
    else if (c->prefill_due && below(3) == 0)
        ask_prefill(c);
    if (c->id && below(2))
        move_transfer(c);
    return true;
}

static void run_step(worker *w)
{
    step_clear(&w->step);
    w->role->type->plan(w->role, &w->step, world.now_ms);
    if (step_is_empty(&w->step))
        return;
    toy_run(&w->model, &w->role->setup.limits, &w->step);
    w->role->type->commit(w->role, &w->step);
}

static uint64_t current_seed;

static void run_seed(uint64_t seed)
{
    world.random = current_seed = seed;
    int n_drafts = (int)below(MAX_DRAFTS + 1);
    open_worker(PREFILL, &PREFILL_ROLE, n_drafts);
    open_worker(DECODE, &DECODE_ROLE, n_drafts);
    for (int i = 0; i < N_CLIENTS; i++)
        make_client(&world.clients[i]);
    for (int round = 0, n_waiting = 1; n_waiting; round++) {
        assert_true(round < MAX_ROUNDS);
        world.now_ms += 10;
        n_waiting = 0;
        for (int i = 0; i < N_CLIENTS; i++)
            n_waiting += serve_client(&world.clients[i]);
        run_step(&world.workers[below(N_SIDES)]);
    }
    for (int i = 0; i < N_CLIENTS; i++)
        vec_free(&world.clients[i].wanted);
    close_worker(&world.workers[PREFILL]);
    close_worker(&world.workers[DECODE]);
}

static void every_reply_is_right_and_every_page_comes_back(void **state)
{
    (void)state;
    const char *only = getenv("BATON_SEED");
    if (only) {
        run_seed(strtoull(only, NULL, 10));
        return;
    }
    for (uint64_t seed = 0; seed < N_SEEDS; seed++)
        run_seed(seed);
    assert_true(world.seen.preemptions && world.seen.accepted && world.seen.rejected && world.seen.cached &&
                world.seen.resumed && world.seen.handoffs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_reply_is_right_and_every_page_comes_back)};
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    if (n_failed)
        print_error("replay with BATON_SEED=%llu\n", (unsigned long long)current_seed);
    return n_failed;
}
