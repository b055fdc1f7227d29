/* A generation's life: it waits, runs an attempt on some workers, and waits again if that attempt breaks. */
#include <inttypes.h>

#include "base/log.h"
#include "base/macros.h"
#include "cache/page_key.h"
#include "router/cluster/prompt_scores.h"
#include "router/cluster/state.h"

enum { RETRY_STEP_MS = 50, MAX_FAILED_TRANSFERS = 2 };

typedef enum {
    WAITING,    /* for an attempt to start */
    RESERVING,  /* Generate is sent */
    PREFILLING, /* Prefill is sent */
    PREFILLED,  /* the prefill worker is done, but its last pages could still die with it */
    DECODING,   /* only the decode worker matters now */
} phase;

struct generation {
    TAILQ_ENTRY(generation) entry;
    generation_request request;
    prompt_keys keys;
    token_vec generated;
    prompt_scores scores; /* gathered until the first output */
    phase phase;

    /* The running attempt */
    uint64_t id;
    uint32_t max_tokens;
    worker *decode;
    worker *prefill;                   /* NULL when DECODING */
    claim decode_claim, prefill_claim; /* the latter until PREFILLED */
    generation_route route;
    char *prefill_class; /* of the prefill worker, if it was used */

    /* What earlier attempts left behind */
    char *decode_class, *prompt_class;
    uint64_t failed_decode, failed_prefill;
    int n_failures, n_failed_transfers;
    char *last_failure;
    int64_t not_before_ms, give_up_ms;
};

static void replace_text(char **slot, const char *text)
{
    free(*slot);
    *slot = text ? xstrdup(text) : NULL;
}

static void report(const generation *g, attempt_event event)
{
    event.route = g->route;
    if (g->request.on_attempt)
        g->request.on_attempt(g->request.context, &event);
}

static void start_waiting(cluster *c, generation *g, int64_t delay_ms)
{
    g->phase = WAITING;
    g->not_before_ms = c->now_ms + delay_ms;
    g->give_up_ms = c->now_ms + CLUSTER_WORKER_WAIT_MS;
    TAILQ_INSERT_TAIL(&c->waiting, g, entry);
    c->n_waiting++;
}

static void stop_waiting(cluster *c, generation *g)
{
    TAILQ_REMOVE(&c->waiting, g, entry);
    c->n_waiting--;
}

static void start_decoding(generation *g)
{
    claim_release(&g->prefill_claim);
    g->prefill = NULL;
    g->phase = DECODING;
}

static void send_cancel(cluster *c, worker *w, uint64_t id)
{
    Wire__Cancel body = WIRE__CANCEL__INIT;
    body.id = id;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_CANCEL;
    message.cancel = &body;
    cluster_send(c, w, &message);
}

/* The one way out of an attempt. `done` is a worker that has forgotten it already, or NULL. */
static void end_attempt(cluster *c, generation *g, const worker *done)
{
    CHECK(g->decode);
    if (g->decode != done)
        send_cancel(c, g->decode, g->id);
    if (g->phase == PREFILLING && g->prefill != done)
        send_cancel(c, g->prefill, g->id);
    start_decoding(g);
    claim_release(&g->decode_claim);
    g->decode = NULL;
    idmap_remove(&c->attempts, g->id);
    TAILQ_REMOVE(&c->running, g, entry);
}

/* Returns the request, whose owner may still have to be told. */
static generation_request end_generation(cluster *c, generation *g, const worker *done)
{
    if (g->phase == WAITING)
        stop_waiting(c, g);
    else
        end_attempt(c, g, done);
    generation_request request = g->request;
    vec_free(&g->generated);
    prompt_keys_clear(&g->keys);
    prompt_scores_free(&g->scores);
    free(g->prefill_class);
    free(g->decode_class);
    free(g->prompt_class);
    free(g->last_failure);
    free(g);
    return request;
}

static void fail(cluster *c, generation *g, const worker *done, generation_failure kind, const char *message)
{
    generation_request request = end_generation(c, g, done);
    request.on_failure(request.context, kind, message);
}

static retry_cause cause_of_retry(const generation *g, const worker *done)
{
    if (done && done->lost)
        return RETRY_WORKER_LOST;
    bool handing_off = g->phase == PREFILLING || g->phase == PREFILLED;
    return handing_off && done && worker_is_ready(done) ? RETRY_TRANSFER_FAILED : RETRY_OTHER;
}

static void retry(cluster *c, generation *g, const worker *done, const char *why)
{
    report(g, (attempt_event){ATTEMPT_BROKE, .cause = cause_of_retry(g, done)});
    end_attempt(c, g, done);
    replace_text(&g->last_failure, why);
    start_waiting(c, g, (int64_t)RETRY_STEP_MS * g->n_failures++);
    cluster_wake_within(c, 0);
}

static bool lacks_scores(const generation *g)
{
    return g->request.on_prompt_scores && !g->generated.count &&
           prompt_scores_next_position(&g->scores) < g->request.prompt->count;
}

static placement_need need_of(const cluster *c, generation *g)
{
    const Wire__Sampling *sampling = &g->request.sampling;
    size_t n_prompt = g->request.prompt->count;
    size_t n_reply = MAX(MAX(sampling->max_tokens, sampling->min_tokens), g->generated.count + 1);
    return (placement_need){.keys = &g->keys,
                            .n_context = n_prompt + n_reply,
                            .n_generated = g->generated.count,
                            .max_tokens = sampling->max_tokens,
                            .now_ms = c->now_ms,
                            .decode_class = g->decode_class,
                            .prompt_class = g->prompt_class,
                            .failed_decode = g->failed_decode,
                            .failed_prefill = g->failed_prefill,
                            .local_only = lacks_scores(g) || g->n_failed_transfers >= MAX_FAILED_TRANSFERS};
}

static digest key_root(cluster *c, const generation *g, const char *foreign_class)
{
    return page_key_root(c->hash, g->request.salt, g->request.salt_length, foreign_class);
}

static void send_generate(cluster *c, generation *g, const placement_choice *choice)
{
    digest root = key_root(c, g, choice->foreign_class);
    Wire__Sampling sampling = g->request.sampling;
    sampling.max_tokens = g->max_tokens;
    Wire__Generate body = WIRE__GENERATE__INIT;
    body.id = g->id;
    body.prompt = g->request.prompt->items;
    body.n_prompt = g->request.prompt->count;
    body.generated = g->generated.items;
    body.n_generated = g->generated.count;
    body.sampling = &sampling;
    body.key_root = (ProtobufCBinaryData){sizeof root.bytes, root.bytes};
    body.constraint = g->request.constraint;
    body.score_from = lacks_scores(g) ? prompt_scores_next_position(&g->scores) : 0;
    body.local_limit = choice->local_limit;
    body.priority = g->request.priority;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_GENERATE;
    message.generate = &body;
    cluster_send(c, g->decode, &message);
}

static void send_prefill(cluster *c, generation *g, uint32_t held_pages)
{
    digest root = key_root(c, g, "");
    Wire__Prefill body = WIRE__PREFILL__INIT;
    body.id = g->id;
    body.prompt = g->request.prompt->items;
    body.n_prompt = g->request.prompt->count;
    body.key_root = (ProtobufCBinaryData){sizeof root.bytes, root.bytes};
    body.held_pages = held_pages;
    body.decode_worker = g->decode->id;
    body.transfer_address = g->decode->status->transfer_address;
    body.priority = g->request.priority;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_PREFILL;
    message.prefill = &body;
    cluster_send(c, g->prefill, &message);
}

/* False if no decode worker will do. */
static bool start_attempt(cluster *c, generation *g)
{
    placement_need need = need_of(c, g);
    placement_choice choice = placement_choose(c->placement, &c->workers, &need);
    if (!choice.decode.worker)
        return false;
    stop_waiting(c, g);
    TAILQ_INSERT_TAIL(&c->running, g, entry);
    g->phase = RESERVING;
    g->id = cluster_mint_id(c);
    idmap_put(&c->attempts, g->id, g);
    g->decode_claim = choice.decode;
    g->prefill_claim = choice.prefill;
    g->decode = choice.decode.worker;
    g->prefill = choice.prefill.worker;
    g->route = (generation_route){.decode = g->decode->id};
    replace_text(&g->prefill_class, NULL);
    g->max_tokens = g->request.sampling.max_tokens;
    if (!g->max_tokens)
        g->max_tokens = g->decode->status->max_context - (uint32_t)g->request.prompt->count;
    int64_t n_uncached = choice.decode.work.tokens + choice.prefill.work.tokens;
    report(g, (attempt_event){ATTEMPT_PLACED, .predicted_tokens = g->request.prompt->count - n_uncached});
    send_generate(c, g, &choice);
    return true;
}

generation *cluster_generate(cluster *c, const generation_request *request, int64_t now_ms)
{
    c->now_ms = now_ms;
    generation *g = xcalloc(1, sizeof *g);
    g->request = *request;
    g->keys =
        (prompt_keys){.prompt = request->prompt, .salt = request->salt, .salt_length = request->salt_length};
    start_waiting(c, g, 0);
    start_attempt(c, g);
    cluster_wake_within(c, BUSY_TICK_MS);
    return g;
}

void cluster_cancel(cluster *c, generation *g)
{
    end_generation(c, g, NULL);
}

/* The index promised pages that the decode worker turned out not to have. */
static void add_prefill_worker(cluster *c, generation *g)
{
    placement_need need = need_of(c, g);
    claim_drop_work(&g->decode_claim);
    g->prefill_claim = placement_choose_prefill(c->placement, &c->workers, &need, g->decode);
    g->prefill = g->prefill_claim.worker;
}

static void on_reserved(cluster *c, const worker *from, const Wire__Reserved *reserved)
{
    generation *g = idmap_get(&c->attempts, reserved->id);
    if (!g || g->decode != from || g->phase != RESERVING)
        return;
    if (!reserved->local && !g->prefill)
        add_prefill_worker(c, g);
    if (reserved->local) {
        start_decoding(g);
    } else if (!g->prefill || !worker_is_ready(g->prefill)) {
        retry(c, g, NULL, "no prefill worker was there for the prompt");
    } else {
        g->phase = PREFILLING;
        g->route.prefill = g->prefill->id;
        replace_text(&g->prefill_class, g->prefill->status->numeric_class);
        send_prefill(c, g, reserved->held_pages);
    }
}

static void on_prefilled(cluster *c, const worker *from, const Wire__Prefilled *prefilled)
{
    generation *g = idmap_get(&c->attempts, prefilled->id);
    if (!g || g->prefill != from || g->phase != PREFILLING)
        return;
    claim_release(&g->prefill_claim);
    g->phase = PREFILLED;
    report(g, (attempt_event){.milestone = ATTEMPT_TRANSFERRED});
}

static void on_prompt_mark(const cluster *c, const worker *from, const Wire__PromptMark *mark)
{
    const generation *g = idmap_get(&c->attempts, mark->id);
    if (g && (g->decode == from || g->prefill == from))
        report(g, (attempt_event){.milestone = mark->computed ? ATTEMPT_COMPUTED : ATTEMPT_COMPUTING});
}

static void on_prompt_scores(cluster *c, const worker *from, const Wire__PromptScores *piece)
{
    generation *g = idmap_get(&c->attempts, piece->id);
    if (!g || g->decode != from)
        return;
    if (lacks_scores(g) &&
        prompt_scores_add(&g->scores, piece, g->request.prompt->count, g->request.sampling.top_logprobs))
        g->n_failures = 0;
    else
        retry(c, g, NULL, "a worker's prompt log-probabilities were out of order or malformed");
}

static void deliver_scores(generation *g)
{
    Wire__PromptScores all = prompt_scores_view(&g->scores);
    g->request.on_prompt_scores(g->request.context, &all);
    prompt_scores_free(&g->scores);
}

static bool is_well_formed(const generation *g, const Wire__Output *output)
{
    size_t n = output->n_tokens, total = g->generated.count + n;
    int32_t n_top = g->request.sampling.top_logprobs;
    bool ends = output->finish != WIRE__FINISH__FINISH_NONE;
    if (!n || total > g->max_tokens || (total == g->max_tokens && !ends) || output->accepted_drafts > n)
        return false;
    return n_top < 0 || (output->n_logprobs == n && output->n_top_tokens == n * (size_t)n_top &&
                         output->n_top_logprobs == output->n_top_tokens);
}

static void record_progress(generation *g, const Wire__Output *output)
{
    if (!g->generated.count) {
        replace_text(&g->decode_class, g->decode->status->numeric_class);
        replace_text(&g->prompt_class, g->prefill_class ? g->prefill_class : g->decode_class);
    }
    start_decoding(g);
    claim_end_prompt(&g->decode_claim);
    claim_add_tokens(&g->decode_claim, (int64_t)output->n_tokens);
    vec_append(&g->generated, output->tokens, output->n_tokens);
    g->n_failures = 0;
}

static void on_output(cluster *c, const worker *from, const Wire__Output *output)
{
    generation *g = idmap_get(&c->attempts, output->id);
    if (!g || g->decode != from)
        return;
    if (output->first_index != g->generated.count || lacks_scores(g) || !is_well_formed(g, output)) {
        log_warn("decode worker %016" PRIx64 " sent an output that is out of order or malformed", from->id);
        retry(c, g, NULL, "a worker's output was out of order or malformed");
        return;
    }
    if (g->request.on_prompt_scores && !g->generated.count)
        deliver_scores(g);
    record_progress(g, output);
    generation_route route = g->route;
    if (output->finish == WIRE__FINISH__FINISH_NONE) {
        g->request.on_output(g->request.context, output, route);
    } else {
        placement_observe_reply(c->placement, g->generated.count);
        generation_request request = end_generation(c, g, from);
        request.on_output(request.context, output, route);
    }
}

static void on_failed(cluster *c, const worker *from, const Wire__Failed *failed)
{
    generation *g = idmap_get(&c->attempts, failed->id);
    if (!g || (g->decode != from && g->prefill != from))
        return;
    log_warn("%s worker %016" PRIx64 " failed a request: %s", worker_role_name(from), from->id,
             failed->message);
    if (!failed->retry) {
        fail(c, g, from, GENERATION_REFUSED, failed->message);
        return;
    }
    if (g->phase == PREFILLING || g->phase == PREFILLED) {
        g->failed_prefill = g->prefill->id;
        g->n_failed_transfers++;
    } else {
        g->failed_decode = from->id;
    }
    retry(c, g, from, failed->message);
}

void generations_receive(cluster *c, worker *from, const Wire__ToRouter *message)
{
    switch (message->body_case) {
    case WIRE__TO_ROUTER__BODY_RESERVED:
        on_reserved(c, from, message->reserved);
        break;
    case WIRE__TO_ROUTER__BODY_PROMPT_MARK:
        on_prompt_mark(c, from, message->prompt_mark);
        break;
    case WIRE__TO_ROUTER__BODY_PREFILLED:
        on_prefilled(c, from, message->prefilled);
        break;
    case WIRE__TO_ROUTER__BODY_OUTPUTS:
        for (size_t i = 0; i < message->outputs->n_outputs; i++)
            on_output(c, from, message->outputs->outputs[i]);
        break;
    case WIRE__TO_ROUTER__BODY_PROMPT_SCORES:
        on_prompt_scores(c, from, message->prompt_scores);
        break;
    case WIRE__TO_ROUTER__BODY_FAILED:
        on_failed(c, from, message->failed);
        break;
    default:
        break;
    }
}

void generations_leave(cluster *c, const worker *lost)
{
    for (generation *g = TAILQ_FIRST(&c->running), *next; g; g = next) {
        next = TAILQ_NEXT(g, entry);
        if (g->decode == lost || g->prefill == lost)
            retry(c, g, lost, "its worker was lost");
    }
}

int64_t cluster_prefill_backlog_tokens(const cluster *c)
{
    int64_t n_tokens = 0;
    for (size_t i = 0; i < c->workers.count; i++)
        if (!worker_decodes(c->workers.items[i]))
            n_tokens += worker_queued(c->workers.items[i]).tokens;
    /* More prefill workers would not help a prompt that waits for room on a decode worker. */
    for (const generation *g = TAILQ_FIRST(&c->running); g; g = TAILQ_NEXT(g, entry))
        if (g->phase == RESERVING)
            n_tokens -= g->prefill_claim.work.tokens;
    return MAX(n_tokens, 0);
}

static void tick_waiting(cluster *c, generation *g)
{
    error why;
    if (g->n_failures >= CLUSTER_MAX_ATTEMPTS)
        error_set(&why, "%d attempts failed; the last because: %s", g->n_failures, g->last_failure);
    else if (c->now_ms < g->not_before_ms || start_attempt(c, g) || c->now_ms < g->give_up_ms)
        return;
    else
        error_set(&why, "no decode worker could take the request for %d s", CLUSTER_WORKER_WAIT_MS / 1000);
    fail(c, g, NULL, GENERATION_UNAVAILABLE, why.message);
}

void generations_tick(cluster *c)
{
    /* A failure's callback may cancel any other generation, so the list is rotated instead of walked. */
    for (size_t turns = c->n_waiting; turns && c->n_waiting; turns--) {
        generation *g = TAILQ_FIRST(&c->waiting);
        TAILQ_REMOVE(&c->waiting, g, entry);
        TAILQ_INSERT_TAIL(&c->waiting, g, entry);
        tick_waiting(c, g);
    }
}

generation_route cluster_route(const generation *g)
{
    return g->route;
}
