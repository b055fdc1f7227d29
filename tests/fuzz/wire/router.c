/* Sections: messages from workers. A section of one byte asks for a reply, and an empty one lets time pass.
 * Whatever workers say, outputs reach a client in order and well formed, and no load is left behind. */
#include "router/cluster/cluster.h"
#include "rpc/rpc.h"
#include "tests/fuzz/wire/protobuf.h"

enum { MAX_CLIENTS = 6, MAX_TOKENS = 5, LONG_PROMPT = 200, SHORT_PROMPT = 3, STEP_MS = 50, PAUSE_MS = 2500 };

typedef struct {
    generation *generation; /* NULL once it has ended */
    token_vec prompt;
    int n_top;
    size_t n_tokens;
} client;

static struct {
    cluster *cluster;
    int64_t now_ms;
    int n_links, n_clients;
    client clients[MAX_CLIENTS];
    VEC(uint64_t) attempts;
} world;

static void *link_connect(void *context, const char *address, error *err)
{
    world.n_links += *address != 0;
    error_set(err, "no address");
    return *address ? context : NULL;
}

static void link_disconnect(void *link)
{
    CHECK(link && world.n_links-- > 0);
}

static bool link_send(void *link, const Wire__ToWorker *message)
{
    CHECK(link && protobuf_c_message_check(&message->base));
    if (message->body_case == WIRE__TO_WORKER__BODY_GENERATE)
        vec_push(&world.attempts, message->generate->id);
    return true;
}

static link_state link_probe(void *link)
{
    CHECK(link);
    return LINK_UP;
}

static void wake_at(void *context, int64_t time_ms)
{
    (void)context;
    CHECK(time_ms >= world.now_ms);
}

static void on_output(void *context, const Wire__Output *output, generation_route route)
{
    client *c = context;
    CHECK(c->generation && route.decode && output->n_tokens && output->first_index == c->n_tokens);
    CHECK((c->n_tokens += output->n_tokens) <= MAX_TOKENS);
    CHECK(c->n_top < 0 || output->n_logprobs == output->n_tokens);
    CHECK(c->n_top < 0 || output->n_top_tokens == output->n_tokens * c->n_top);
    if (output->finish)
        c->generation = NULL;
}

static void on_failure(void *context, generation_failure kind, const char *message)
{
    (void)kind;
    client *c = context;
    CHECK(c->generation && message);
    c->generation = NULL;
}

static void on_prompt_scores(void *context, const Wire__PromptScores *scores)
{
    const client *c = context;
    CHECK(!c->n_tokens && scores->n_logprobs == c->prompt.count - 1);
    CHECK(scores->n_top_tokens == scores->n_logprobs * c->n_top);
}

enum { IS_LONG = 1, WANTS_LOGPROBS = 2, WANTS_SCORES = 4 };
enum { IMAGE_BYTES = 5, PIECE_BYTES = 2 }; /* a long prompt has an image */

static void ask(uint8_t settings)
{
    client *c = &world.clients[world.n_clients++];
    *c = (client){.n_top = settings & (WANTS_LOGPROBS | WANTS_SCORES) ? settings >> 7 : -1};
    while (c->prompt.count < (settings & IS_LONG ? LONG_PROMPT : SHORT_PROMPT))
        vec_push(&c->prompt, 0);
    static uint8_t pixels[IMAGE_BYTES];
    static prompt_image image = {.n_rows = 1, .n_columns = 1, .pixels = pixels};
    static const prompt_image_vec images = {.items = &image, .count = 1};
    generation_request request = {.prompt = &c->prompt,
                                  .images = settings & IS_LONG ? &images : NULL,
                                  .cell_bytes = IMAGE_BYTES,
                                  .sampling = WIRE__SAMPLING__INIT,
                                  .salt = "",
                                  .on_output = on_output,
                                  .on_failure = on_failure,
                                  .on_prompt_scores = settings & WANTS_SCORES ? on_prompt_scores : NULL,
                                  .context = c};
    request.sampling.max_tokens = MAX_TOKENS;
    request.sampling.top_logprobs = c->n_top;
    c->generation = cluster_generate(world.cluster, &request, world.now_ms);
}

static void receive(text_span section)
{
    uint8_t *bytes = xmemdup(section.data, section.length);
    for (size_t at = 0; at + sizeof(uint64_t) <= section.length; at++) {
        uint64_t word;
        memcpy(&word, section.data + at, sizeof word);
        if (word >= ID_MARK && word - ID_MARK < world.attempts.count)
            memcpy(bytes + at, &world.attempts.items[word - ID_MARK], sizeof word);
    }
    Wire__ToRouter *message = wire__to_router__unpack(NULL, section.length, bytes);
    if (message)
        cluster_receive(world.cluster, message, world.now_ms);
    wire__to_router__free_unpacked(message, NULL);
    free(bytes);
}

static void finish(void)
{
    for (client *c = world.clients; c < world.clients + world.n_clients; c++) {
        if (c->generation)
            cluster_cancel(world.cluster, c->generation);
        vec_free(&c->prompt);
    }
    const worker_vec *workers = cluster_workers(world.cluster);
    for (size_t i = 0; i < workers->count; i++) {
        const worker *w = workers->items[i];
        CHECK(!w->n_requests && !w->context_tokens && !w->arriving_tokens && !w->claimed.tokens);
    }
    cluster_free(world.cluster);
    CHECK(!world.n_links);
    vec_free(&world.attempts);
    memset(&world, 0, sizeof world);
}

static void run(text_span input)
{
    text_span first = fuzz_take_section(&input);
    uint8_t settings = fuzz_take_byte(&first);
    world.cluster =
        cluster_create(&(cluster_config){.model = "m",
                                         .split = settings % 3,
                                         .placement = settings / 3 % 3,
                                         .quiet = true,
                                         .piece_bytes = PIECE_BYTES},
                       &(cluster_io){&world, link_connect, link_disconnect, link_send, link_probe, wake_at});
    while (input.length) {
        text_span section = fuzz_take_section(&input);
        if (section.length == 1 && world.n_clients < MAX_CLIENTS)
            ask((uint8_t)*section.data);
        else if (section.length)
            receive(section);
        cluster_tick(world.cluster, world.now_ms += section.length ? STEP_MS : PAUSE_MS);
        CHECK(cluster_prefill_backlog_tokens(world.cluster) >= 0);
    }
    finish();
}

enum { PREFILL_ID = 1, DECODE_ID };

#define ADD(input, from, CASE, member, body)                                                                 \
    protobuf_add_section(input,                                                                              \
                         &(Wire__ToRouter){.base = PROTOBUF_C_MESSAGE_INIT(&wire__to_router__descriptor),    \
                                           .worker = (from),                                                 \
                                           .body_case = WIRE__TO_ROUTER__BODY_##CASE,                        \
                                           .member = (body)}                                                 \
                              .base)

static void add_worker(buf *input, uint64_t id)
{
    Wire__Status status = WIRE__STATUS__INIT;
    status.protocol = RPC_PROTOCOL;
    status.role = id == DECODE_ID ? WIRE__ROLE__ROLE_DECODE : WIRE__ROLE__ROLE_PREFILL;
    status.address = id == DECODE_ID ? "d" : "p";
    status.model = "m";
    status.max_context = 1000;
    status.prefix_cache = true;
    status.load = &(Wire__Load)WIRE__LOAD__INIT;
    status.rates = &(Wire__Rates)WIRE__RATES__INIT;
    status.pages = &(Wire__Pages)WIRE__PAGES__INIT;
    ADD(input, id, STATUS, status, &status);
    Wire__CacheEvents events = WIRE__CACHE_EVENTS__INIT;
    Wire__Snapshot snapshot = WIRE__SNAPSHOT__INIT;
    events.events = snapshot.keys = (uint64_t[]){3, 5, 2};
    events.first = events.n_events = snapshot.n_keys = snapshot.n_events = 3;
    snapshot.last = true;
    ADD(input, id, CACHE_EVENTS, cache_events, &events);
    ADD(input, id, SNAPSHOT, snapshot, &snapshot);
}

/* The first attempt fails after two tokens, and the second ends the reply. */
static void add_reply(buf *input, uint8_t settings)
{
    Wire__Reserved reserved = WIRE__RESERVED__INIT;
    Wire__Prefilled prefilled = WIRE__PREFILLED__INIT;
    Wire__PromptScores scores = WIRE__PROMPT_SCORES__INIT;
    Wire__Output output = WIRE__OUTPUT__INIT;
    Wire__Failed failed = WIRE__FAILED__INIT;
    reserved.id = prefilled.id = scores.id = output.id = failed.id = ID_MARK;
    reserved.local = !(settings & IS_LONG);
    scores.first_position = failed.retry = 1;
    scores.logprobs = output.logprobs = (float[]){-1, -2};
    output.tokens = (int32_t[]){1, 2};
    scores.n_logprobs = output.n_logprobs = output.n_tokens = 2;
    Wire__Outputs outputs = WIRE__OUTPUTS__INIT;
    outputs.outputs = (Wire__Output *[]){&output};
    outputs.n_outputs = 1;
    buf_format(input, "%c" CUT, settings);
    ADD(input, DECODE_ID, RESERVED, reserved, &reserved);
    Wire__WantPixels want = WIRE__WANT_PIXELS__INIT;
    want.id = ID_MARK;
    want.n_bytes = IMAGE_BYTES;
    if (settings & IS_LONG)
        ADD(input, DECODE_ID, WANT_PIXELS, want_pixels, &want);
    ADD(input, PREFILL_ID, PREFILLED, prefilled, &prefilled);
    if (settings & WANTS_SCORES)
        ADD(input, DECODE_ID, PROMPT_SCORES, prompt_scores, &scores);
    ADD(input, DECODE_ID, OUTPUTS, outputs, &outputs);
    ADD(input, DECODE_ID, FAILED, failed, &failed);
    buf_append_text(input, CUT);
    output.id++;
    output.first_index = 2;
    output.finish = WIRE__FINISH__FINISH_STOP;
    ADD(input, DECODE_ID, OUTPUTS, outputs, &outputs);
}

static void setup(void)
{
    for (int settings = 0; settings <= WANTS_SCORES; settings++) {
        buf input = {0};
        buf_format(&input, "%c" CUT, settings);
        add_worker(&input, PREFILL_ID);
        add_worker(&input, DECODE_ID);
        add_reply(&input, settings);
        fuzz_seed(&input);
        buf_free(&input);
    }
}

static bool mutate(text_span section, uint64_t *random, buf *out)
{
    return section.length > 1 && protobuf_mutate(&wire__to_router__descriptor, section, random, out);
}

FUZZ_PART('r', setup, run, mutate)
