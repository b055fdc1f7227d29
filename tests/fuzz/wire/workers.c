/* Sections: messages from a router, each given to both roles; one that is none is the record that ends a
 * transfer. Steps must stay within what the runner has allocated, and every page must come back. */
#include <math.h>

#include "base/sha256.h"
#include "decode/scheduler.h"
#include "engine/step_images.h"
#include "grammar/grammar.h"
#include "prefill/scheduler.h"
#include "tests/fuzz/wire/protobuf.h"

enum { VOCAB = 300, WIDTH = 4, N_PAGES = 6, N_LINKS = 2, STEPS_PER_SECTION = 4, MAX_GROUPS = 3 };
enum { IMAGE_TOKEN = 0, MAX_IMAGE_TOKENS = 80, TOKEN_BYTES = 2, N_STATE_PAGES = 2 };

typedef struct {
    role *role;
    step step;
    VEC(uint64_t) transfers; /* those that are open */
    uint64_t random;
    int n_pages;
} worker;

static const step_limits LIMITS = {.max_chunks = 2,
                                   .max_prompt_tokens = 100,
                                   .max_groups = MAX_GROUPS,
                                   .max_drawing_rows = 3 * MAX_GROUPS,
                                   .max_replay_rows = 40,
                                   .max_context = N_PAGES * PAGE_TOKENS,
                                   .reads_next_token = true,
                                   .min_drafts = 2,
                                   .max_drafts = 2};

static token_loader *tokens;
static token_scores scores[MAX_SCORED_ROWS];

static void on_send(void *links, uint32_t link, Wire__ToRouter *message)
{
    (void)links;
    CHECK(link < N_LINKS && protobuf_c_message_check(&message->base));
}

static void on_pages(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    (void)id;
    CHECK(n_pages >= 0);
    for (int i = 0; i < n_pages; i++)
        CHECK(pages[i] >= 0 && pages[i] < ((worker *)t)->n_pages);
}

static void on_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                    const void *record, size_t bytes)
{
    CHECK(n_sliding >= 0 && n_sliding <= n_pages);
    CHECK(record && bytes <= TRANSFER_MAX_RECORD_BYTES);
    on_pages(t, id, pages, n_pages);
}

static void on_begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address, size_t length)
{
    (void)peer, (void)address, (void)length;
    vec_push(&((worker *)t)->transfers, id);
}

static void on_expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    CHECK(n_sliding >= 0 && n_sliding <= n_pages);
    on_begin(t, id, 0, NULL, 0);
    on_pages(t, id, pages, n_pages);
}

static void on_cancel(owner_transfer *t, uint64_t id)
{
    (void)t, (void)id;
}

static bool is_token(int32_t token)
{
    return token >= 0 && token < VOCAB;
}

static void check_rule(const step *s, const sample_rule *rule)
{
    CHECK(isfinite(rule->temperature) && rule->temperature >= 0 && rule->top_p >= 0 && rule->top_p <= 1);
    CHECK(rule->top_k >= 0 && rule->top_k < VOCAB && rule->n_top_logprobs <= MAX_TOP_LOGPROBS);
    CHECK(rule->mask >= 0 && rule->mask <= step_mask_slots(&LIMITS));
    CHECK(!rule->forced || is_token(rule->forced - 1));
    const sample_penalties *penalties = &rule->penalties;
    CHECK(penalties->history >= 0 && penalties->history <= MAX_GROUPS && rule->n_edits <= MAX_RULE_EDITS);
    CHECK(!penalties->history ||
          (penalties->repetition > 0 && isfinite(penalties->frequency + penalties->presence)));
    CHECK((size_t)rule->first_edit + rule->n_edits <= s->edits.count);
    for (int i = 0; i < rule->n_edits; i++) {
        const logit_edit *edit = &s->edits.items[rule->first_edit + i];
        CHECK(is_token(edit->token) && !isnan(edit->bias) && (!i || edit[-1].token < edit->token));
    }
}

static void check_rows(const step_sequence *seq, int first_position, int n_rows)
{
    CHECK(first_position >= 0 && n_rows > 0);
    CHECK(first_position + n_rows <= seq->pages.count * PAGE_TOKENS);
    CHECK(!seq->restored.count || seq->restored.count == seq->state.count);
    CHECK(!seq->saved.count || seq->saved.count == seq->state.count);
}

static void check_chunks(const step *s, const step_chunk_vec *chunks)
{
    for (size_t n = 0; n < chunks->count; n++) {
        const step_chunk *chunk = &chunks->items[n];
        check_rows(&chunk->seq, chunk->first_position, chunk->n_tokens);
        for (int i = 0; i <= chunk->n_tokens; i++)
            CHECK(is_token(s->tokens.items[chunk->first_token + i]));
    }
}

/* Reads all of each image, as the encoder does, for the sanitizers to watch. */
static void check_images(const step *s)
{
    image_slice_vec slices = {0};
    CHECK(step_images_find(s, LIMITS.reads_next_token, &slices) <= 1 + step_images_max_tokens(&LIMITS));
    for (size_t i = 0; i < slices.count; i++) {
        const prompt_image *image = slices.items[i].image;
        CHECK(image->pixels && prompt_image_tokens(image) <= MAX_IMAGE_TOKENS);
        free(xmemdup(image->pixels, (size_t)prompt_image_tokens(image) * TOKEN_BYTES));
    }
    vec_free(&slices);
}

/* In place of the model. From two tokens only, so that drafts are often right. */
static void draw(worker *w, step_group *group, int32_t *sampled)
{
    check_rows(&group->seq, group->first_position, group->n_rows);
    for (int row = 0; row < group->n_rows; row++) {
        const sample_rule *rule = &w->step.rules.items[group->first_rule + row];
        CHECK(is_token(group->tokens[row]));
        check_rule(&w->step, rule);
        sampled[row] = rule->forced ? rule->forced - 1 : 100 + (int32_t)random_below(&w->random, 2);
    }
    for (int i = 0; i < MAX_DRAFTS; i++)
        group->drafts[i] = 100;
    group->sampled = sampled;
}

static void run_step(worker *w, int64_t now_ms)
{
    int32_t sampled[MAX_GROUPS][MAX_GROUP_ROWS];
    step *s = &w->step;
    step_clear(s);
    w->role->type->plan(w->role, s, now_ms);
    if (step_is_empty(s))
        return;
    if (s->restricts_draws)
        w->role->type->restrict_draws(w->role, s);
    CHECK(s->groups.count + s->replays.count <= MAX_GROUPS);
    check_chunks(s, &s->chunks);
    check_chunks(s, &s->replays);
    check_images(s);
    for (size_t i = 0; i < s->scorings.count; i++)
        s->scorings.items[i].scores = scores;
    for (size_t i = 0; i < s->groups.count; i++) {
        draw(w, &s->groups.items[i], sampled[i]);
        s->groups.items[i].scores = scores;
    }
    w->role->type->commit(w->role, s);
}

static void end_transfer(worker *w, transfer_outcome outcome, text_span record)
{
    transfer_event event = {w->transfers.items[0], outcome, {"failed"}, (void *)record.data, record.length};
    vec_remove(&w->transfers, 0);
    role_on_transfer(w->role, &event);
}

static void take_section(worker *w, text_span section, int64_t now_ms)
{
    Wire__ToWorker *message = wire__to_worker__unpack(NULL, section.length, (const uint8_t *)section.data);
    if (message && message->body_case) {
        message->link %= N_LINKS;
        role_on_message(w->role, message, now_ms);
    } else if (w->transfers.count) {
        end_transfer(w, section.length ? TRANSFER_DONE : TRANSFER_FAILED, section);
    }
    wire__to_worker__free_unpacked(message, NULL);
    for (int i = 0; i < STEPS_PER_SECTION; i++)
        run_step(w, now_ms);
}

static void play(const role_type *type, int n_state_pages, text_span input)
{
    worker w = {.n_pages = N_PAGES + 2 * n_state_pages};
    page_pool *pool = page_pool_create(w.n_pages);
    w.role = type->create(&(role_setup){
        .io = {.send = on_send,
               .transfers = (owner_transfer *)&w,
               .expect = on_expect,
               .begin = on_begin,
               .send_pages = on_pages,
               .send_last = on_last,
               .cancel = on_cancel},
        .pool = pool,
        .rules = {.width = WIDTH,
                  .vocab = VOCAB,
                  .max_context = LIMITS.max_context,
                  .prefix_cache = true,
                  .keys_next_token = true,
                  .n_state_pages = n_state_pages,
                  .images = {IMAGE_TOKEN, MAX_IMAGE_TOKENS, TOKEN_BYTES}},
        .limits = LIMITS,
        .tokens = tokens,
    });
    for (int64_t now_ms = 0; input.length; now_ms += 700)
        take_section(&w, fuzz_take_section(&input), now_ms);
    for (uint32_t link = 0; link < N_LINKS; link++)
        role_on_router_lost(w.role, link);
    while (w.transfers.count)
        end_transfer(&w, TRANSFER_CANCELLED, input);
    CHECK(!w.role->requests.ranked.count && page_pool_audit(pool, &(error){0}));
    type->free(w.role);
    page_pool_free(pool);
    step_free(&w.step);
    vec_free(&w.transfers);
}

static void run(text_span input)
{
    for (int n_state_pages = 0; n_state_pages <= N_STATE_PAGES; n_state_pages += N_STATE_PAGES) {
        play(&PREFILL_ROLE, n_state_pages, input);
        play(&DECODE_ROLE, n_state_pages, input);
    }
}

#define ADD(input, CASE, member, body)                                                                       \
    protobuf_add_section(input,                                                                              \
                         &(Wire__ToWorker){.base = PROTOBUF_C_MESSAGE_INIT(&wire__to_worker__descriptor),    \
                                           .body_case = WIRE__TO_WORKER__BODY_##CASE,                        \
                                           .member = (body)}                                                 \
                              .base)

static void add_pixels(buf *input, uint64_t id, const Wire__Image *image)
{
    static uint8_t row[MAX_IMAGE_TOKENS * TOKEN_BYTES];
    Wire__Pixels piece = WIRE__PIXELS__INIT;
    piece.id = id;
    piece.data = (ProtobufCBinaryData){(size_t)image->n_columns * TOKEN_BYTES, row};
    for (uint32_t i = 0; i < image->n_rows; i++, piece.offset += piece.data.len)
        ADD(input, PIXELS, pixels, &piece);
}

/* Two replies, of which the first waits for pages; the prefill of those; moves out and in; a cancellation. */
static void seed(Wire__Constraint *constraint, bool has_image)
{
    static int32_t prompt[2 * PAGE_TOKENS - 1];
    static uint8_t zeros[sizeof(digest)];
    Wire__Sampling sampling = WIRE__SAMPLING__INIT;
    sampling.top_p = sampling.repetition_penalty = sampling.presence_penalty = 1;
    sampling.max_tokens = 20;
    sampling.stop_tokens = prompt;
    sampling.n_stop_tokens = 1;
    Wire__Generate generate = WIRE__GENERATE__INIT;
    Wire__Prefill prefill = WIRE__PREFILL__INIT;
    generate.prompt = prefill.prompt = prompt;
    generate.n_prompt = prefill.n_prompt = COUNT_OF(prompt);
    generate.key_root = prefill.key_root = (ProtobufCBinaryData){sizeof zeros, zeros};
    generate.sampling = &sampling;
    generate.constraint = constraint;
    Wire__Image image = WIRE__IMAGE__INIT, *images = &image;
    image.position = PAGE_TOKENS / 2;
    image.n_rows = has_image ? 2 : 0;
    image.n_columns = MAX_IMAGE_TOKENS / 2;
    image.content = generate.key_root;
    generate.images = prefill.images = &images;
    generate.n_images = prefill.n_images = has_image;
    Wire__Handoff handoff = WIRE__HANDOFF__INIT;
    handoff.hidden = (ProtobufCBinaryData){WIDTH * sizeof(bf16), zeros};
    buf input = {0};
    ADD(&input, GENERATE, generate, &generate);
    ADD(&input, PREFILL, prefill, &prefill);
    add_pixels(&input, prefill.id, &image);
    protobuf_add_section(&input, &handoff.base);
    generate.id = generate.score_from = 1;
    ADD(&input, GENERATE, generate, &generate);
    add_pixels(&input, generate.id, &image);
    Wire__Move move = WIRE__MOVE__INIT;
    move.next_id = 2;
    move.n_reserved = move.n_delivered = 1;
    ADD(&input, MOVE, move, &move);
    generate.id = 3;
    generate.score_from = 0;
    generate.moves_in = true;
    generate.generated = handoff.later_tokens = (int32_t[]){3};
    generate.n_generated = handoff.n_later_tokens = 1;
    ADD(&input, GENERATE, generate, &generate);
    protobuf_add_section(&input, &handoff.base);
    ADD(&input, CANCEL, cancel, &(Wire__Cancel)WIRE__CANCEL__INIT);
    fuzz_seed(&input);
    buf_free(&input);
}

static void setup(void)
{
    tokens = token_loader_start("tests/data/tiny-v3/tokenizer.json", VOCAB);
    CHECK(token_loader_wait(tokens, &(error){0}));
    for (size_t i = 0; i < COUNT_OF(scores); i++)
        scores[i].finite = true;
    buf grammar = {0};
    grammar_builder *b = grammar_begin(NULL);
    CHECK(grammar_finish(b, grammar_text_without(b, "x"), &grammar, &(error){0}));
    Wire__Reasoning reasoning = WIRE__REASONING__INIT;
    reasoning.budget = reasoning.end_token = 2;
    Wire__Constraint constraint = WIRE__CONSTRAINT__INIT;
    constraint.grammar = (ProtobufCBinaryData){grammar.length, (uint8_t *)grammar.data};
    constraint.reasoning = &reasoning;
    seed(&constraint, false);
    seed(NULL, false);
    seed(NULL, true);
    buf_free(&grammar);
}

static bool mutate(text_span section, uint64_t *random, buf *out)
{
    return protobuf_mutate(&wire__to_worker__descriptor, section, random, out);
}

FUZZ_PART('w', setup, run, mutate)
