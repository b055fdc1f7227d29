/* Requests that check each output against the toy model, in the numeric classes of its route. */
#include "tests/simulation/world.h"

enum { ARRIVALS_MS = 12000 };

typedef struct {
    toy_reply reply;
    uint32_t max_tokens;
    cluster *cluster;
    generation *generation; /* while it runs */
    bool deadly, ended;
} client;

static client clients[N_CLIENTS];

static void end(client *c)
{
    assert_false(c->ended);
    c->ended = true;
    c->generation = NULL;
}

/* Whatever weights the worker has, the answer must be that of the routers'. */
static toy_class class_of(uint64_t worker_id)
{
    return (toy_class){.weights = *TOY_WEIGHTS,
                       .kernels = world.workers.items[worker_id - 1]->model.numerics.kernels};
}

static void check_tokens(const toy_reply *reply, size_t first, generation_route route)
{
    toy_class decode = class_of(route.decode), prompt = route.prefill ? class_of(route.prefill) : decode;
    seen.mixed_outputs += prompt.kernels != decode.kernels;
    /* A draining worker that preempts a reply computes its prompt again by itself. */
    bool may_be_local = world.workers.items[route.decode - 1]->role->draining;
    assert_true(toy_gives(reply, prompt, decode, first) ||
                (may_be_local && toy_gives(reply, decode, decode, first)));
}

static void on_output(void *context, const Wire__Output *output, generation_route route)
{
    client *c = context;
    token_vec *tokens = &c->reply.tokens;
    assert_false(c->ended);
    vec_append(tokens, output->tokens, output->n_tokens);
    assert_in_range(tokens->count, 1, c->max_tokens);
    check_tokens(&c->reply, tokens->count - output->n_tokens, route);
    seen.accepted += output->accepted_drafts;
    seen.rejected += output->rejected_drafts;
    seen.cached += output->cached_tokens;
    assert_int_equal(output->finish != WIRE__FINISH__FINISH_NONE, tokens->count == c->max_tokens);
    if (tokens->count == c->max_tokens) {
        seen.answers++;
        seen.pictured_answers += c->reply.images.count > 0;
        end(c);
    }
}

/* A storm may leave a request without a worker for long, but bad KV is always computed again. */
static void on_failure(void *context, generation_failure kind, const char *message)
{
    client *c = context;
    if (kind != GENERATION_UNAVAILABLE || !(world.stormy || c->deadly) || strstr(message, "not finite"))
        fail_msg("request %td failed: %s", c - clients, message);
    seen.errors += !c->deadly;
    end(c);
}

static void on_attempt(void *context, const attempt_event *event)
{
    (void)context;
    seen.retries += event->milestone == ATTEMPT_BROKE;
}

static void leave(void *context)
{
    client *c = context;
    if (c->ended)
        return;
    cluster_cancel(c->cluster, c->generation);
    seen.cancellations++;
    end(c);
}

static void arrive(void *context)
{
    client *c = context;
    generation_request request = {.prompt = &c->reply.prompt,
                                  .images = &c->reply.images,
                                  .cell_bytes = 1,
                                  .sampling = WIRE__SAMPLING__INIT,
                                  .salt = "",
                                  .tenant = (uint64_t)(c - clients) % world.n_tenants,
                                  .precedence = below(8) ? 0 : -1,
                                  .priority = below(3),
                                  .streamed = below(2),
                                  .on_output = on_output,
                                  .on_failure = on_failure,
                                  .on_attempt = on_attempt,
                                  .context = c};
    request.sampling.seed = c->reply.seed;
    request.sampling.max_tokens = c->max_tokens;
    request.sampling.top_logprobs = -1;
    request.sampling.top_p = request.sampling.repetition_penalty = 1;
    c->generation = cluster_generate(c->cluster, &request, now_ms());
    if (below(6) == 0)
        after(below(below(2) ? 100 : 2000), leave, c);
}

/* Images have few places and contents, so many prompts differ in nothing else. They may start or end a
 * prompt, touch each other, and begin at a page's edge. */
static void add_images(client *c)
{
    static const prompt_image PLACES[] = {
        {.position = 0, .n_rows = 2, .n_columns = 3},
        {.position = PAGE_TOKENS, .n_rows = TOY_IMAGE_SIDE, .n_columns = TOY_IMAGE_SIDE},
        {.position = PAGE_TOKENS + TOY_IMAGE_SIDE * TOY_IMAGE_SIDE, .n_rows = 7, .n_columns = 8}};
    for (size_t i = 0; i < COUNT_OF(PLACES); i++) {
        prompt_image image = PLACES[i];
        if (below(2))
            continue;
        image.content = (digest){{(uint8_t)i, (uint8_t)below(2)}};
        image.pixels = xmalloc(prompt_image_tokens(&image));
        while (c->reply.prompt.count < (size_t)prompt_image_end(&image))
            vec_push(&c->reply.prompt, 0);
        for (int cell = 0; cell < prompt_image_tokens(&image); cell++) {
            c->reply.prompt.items[image.position + cell] = TOY_IMAGE_TOKEN;
            image.pixels[cell] = (uint8_t)random_at(2 * i + image.content.bytes[1], cell);
        }
        vec_push(&c->reply.images, image);
    }
}

/* Prompts share a prefix, and part from it at or beside a page edge. */
static void make_client(client *c, bool deadly)
{
    uint32_t fork = PAGE_TOKENS * (1 + below(4)) - 1;
    fork += below(3);
    *c = (client){.reply.seed = c - clients, .max_tokens = 1 + below(MAX_REPLY), .deadly = deadly};
    vec_push(&c->reply.prompt, deadly ? DEADLY_TOKEN : 0);
    for (uint32_t i = 1, n_prompt = 1 + below(MAX_PROMPT); i < n_prompt; i++)
        vec_push(&c->reply.prompt, (int32_t)(i < fork ? i % TOY_VOCAB : below(TOY_VOCAB)));
    if (!deadly && below(2))
        add_images(c);
}

void clients_start(bool one_is_deadly)
{
    double burst_ms = 0;
    for (int i = 0; i < N_CLIENTS; i++) {
        make_client(&clients[i], one_is_deadly && i == 0);
        clients[i].cluster = world.routers[one_is_deadly ? 0 : below(N_ROUTERS)].cluster;
        if (i % 4 == 0)
            burst_ms = below(ARRIVALS_MS);
        after(burst_ms + below(200), arrive, &clients[i]);
    }
}

bool clients_are_done(void)
{
    for (int i = 0; i < N_CLIENTS; i++)
        if (!clients[i].ended)
            return false;
    return true;
}

void clients_free(void)
{
    for (int i = 0; i < N_CLIENTS; i++) {
        for (size_t index = 0; index < clients[i].reply.images.count; index++)
            free(clients[i].reply.images.items[index].pixels);
        vec_free(&clients[i].reply.images);
        vec_free(&clients[i].reply.prompt);
        vec_free(&clients[i].reply.tokens);
    }
}
