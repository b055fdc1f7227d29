/* What token masks add to a decode step of 64 replies: bench_masks [TOKENIZER_JSON].
 *
 * Without a file the vocabulary is made up: 151,936 words, CJK characters, punctuation and indents. Times are
 * this thread's processor time, and cover opening matchers, masks, accepting, and one copy of each new mask.
 */
#include <stdio.h>
#include <time.h>

#include "base/macros.h"
#include "base/random.h"
#include "grammar/grammar.h"
#include "grammar/matcher.h"

enum { BATCH = 64, N_STEPS = 1000, N_SLOTS = 2048, MADE_UP_VOCAB = 151936, MAX_MADE_UP_BYTES = 128 };

static const char DOCUMENT[] =
    "{\n  \"title\": \"Quarterly report on the northern warehouses\",\n  \"status\": \"approved\",\n"
    "  \"created\": \"2025-03-14T09:26:53Z\",\n  \"items\": [\n"
    "    {\"name\": \"steel brackets\", \"count\": 1200, \"price\": 3.75, \"note\": \"Delivered two days "
    "late "
    "because the supplier moved its dispatch centre, and nobody told the driver\"},\n"
    "    {\"name\": \"oak panels\", \"count\": 48, \"price\": 112.5, \"note\": null},\n"
    "    {\"name\": \"glass doors\", \"count\": 7, \"price\": 640, \"note\": \"One arrived cracked and was "
    "sent "
    "back the same afternoon\"}\n  ],\n  \"summary\": \"Stock levels are healthy across all three sites, "
    "though "
    "the cost of timber keeps rising and should be reviewed before the next order is placed\"\n}";

/* Each %s restricts a free string. */
#define SCHEMA                                                                                               \
    "{\"properties\": {\"title\": {\"type\": \"string\"%s}, \"status\": {\"enum\": [\"draft\", "             \
    "\"approved\"]},"                                                                                        \
    "\"created\": {\"format\": \"date-time\"}, \"items\": {\"items\": {\"properties\": {"                    \
    "\"name\": {\"type\": \"string\"%s}, \"count\": {\"type\": \"integer\", \"minimum\": 0},"                \
    "\"price\": {\"type\": \"number\"}, \"note\": {\"type\": [\"string\", \"null\"]%s}},"                    \
    "\"required\": [\"name\", \"count\", \"price\"]}}, \"summary\": {\"type\": \"string\"%s}},"              \
    "\"required\": [\"title\", \"items\", \"summary\"]}"

typedef struct {
    const char *name, *restriction; /* no restriction means json_object */
    bool shared;                    /* else no two requests have the same grammar */
} workload;

static const workload WORKLOADS[] = {
    {"json_object", NULL, true},
    {"one schema", "", true},
    {"one schema, maxLength", ", \"maxLength\": 200", true},
    {"one schema, pattern", ", \"pattern\": \"^[A-Za-z ,]{1,200}$\"", true},
    {"new schemas", "", false},
    {"new schemas, maxLength", ", \"maxLength\": 200", false},
};

typedef struct {
    token_index *tokens;
    token_vec document;
    int32_t end_token;
    mask_cache *masks;
    matcher_pool *pool;
    uint32_t *staging;
    buf grammar;
    size_t n_fresh;
} bench;

typedef struct {
    matcher *matcher;
    size_t at;
} reply;

static double cpu_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static size_t make_up_token(int id, char *text, uint64_t *random)
{
    static const char LETTERS[] = "eeettaaooiinnsshrrdlcumwfgypbvk",
                      MARKS[] = "\"\"\n\n\\<{}[]():;,.=-_/'*> ";
    size_t length = 0;
    if (id < 256) {
        text[length++] = (char)id;
    } else if (id < 500) {
        length = id / 2 - 126;
        memset(text, ' ', length);
        text[0] = id % 2 ? '\n' : ' ';
    } else if (id < 10000) {
        for (size_t wanted = 2 + random_below(random, 4); length < wanted;)
            text[length++] = MARKS[random_below(random, sizeof MARKS - 1)];
    } else if (id < 55000) {
        for (size_t wanted = 2 + random_below(random, 8); length < wanted; length++)
            text[length] =
                (char)(length % 3 ? 0x80 + random_below(random, 64) : 0xe4 + random_below(random, 6));
    } else {
        if (id % 2)
            text[length++] = ' ';
        for (size_t wanted = 3 + random_below(random, 9); length < wanted;)
            text[length++] = LETTERS[random_below(random, sizeof LETTERS - 1)];
    }
    return length;
}

static token_index *make_up_vocabulary(void)
{
    char *bytes = xcalloc(MADE_UP_VOCAB, MAX_MADE_UP_BYTES);
    text_span *tokens = xcalloc(MADE_UP_VOCAB, sizeof *tokens);
    uint64_t random = 1;
    for (int id = 0; id < MADE_UP_VOCAB - 1; id++) {
        char *text = bytes + (size_t)id * MAX_MADE_UP_BYTES;
        tokens[id] = (text_span){text, make_up_token(id, text, &random)};
    }
    token_index *index = token_index_create(tokens, MADE_UP_VOCAB);
    free(tokens);
    free(bytes);
    return index;
}

static void split_document(bench *b)
{
    for (const char *rest = DOCUMENT; *rest;) {
        int32_t best = b->end_token;
        for (int32_t token = 0; token < b->end_token; token++) {
            text_span bytes = token_index_bytes(b->tokens, token);
            if (bytes.length > token_index_bytes(b->tokens, best).length &&
                strnlen(rest, bytes.length) == bytes.length && !memcmp(rest, bytes.data, bytes.length))
                best = token;
        }
        CHECK(best != b->end_token);
        vec_push(&b->document, best);
        rest += token_index_bytes(b->tokens, best).length;
    }
    vec_push(&b->document, b->end_token);
}

static void build_grammar(bench *b, const workload *w)
{
    const char *more = w->restriction;
    char *text = more ? xformat(SCHEMA, more, more, more, more) : xstrdup("{\"type\": \"object\"}");
    json_t *schema = json_loads(text, 0, NULL);
    grammar_builder *builder = grammar_begin(NULL);
    buf_truncate(&b->grammar, 0);
    CHECK(schema &&
          grammar_finish(builder, grammar_json_schema(builder, schema, schema), &b->grammar, &(error){0}));
    json_decref(schema);
    free(text);
}

/* Plans `n_rows` rows, of which all are accepted, as with perfect drafts. */
static void advance(bench *b, reply *r, int n_rows)
{
    size_t mask_bytes = CEIL_DIV(token_index_vocab(b->tokens), 32) * sizeof(uint32_t);
    size_t end = MIN(r->at + n_rows, b->document.count);
    for (size_t at = r->at; at < end; at++) {
        matcher_mask_slot mask;
        CHECK(at == r->at || matcher_accept(r->matcher, b->document.items[at - 1]));
        CHECK(matcher_mask(r->matcher, false, &mask, &(error){0}));
        if (mask.fresh)
            memcpy(b->staging, mask_cache_words(b->masks, mask.slot), mask_bytes);
        b->n_fresh += mask.fresh;
    }
    matcher_rollback(r->matcher);
    for (; r->at < end; r->at++) {
        CHECK(matcher_accept(r->matcher, b->document.items[r->at]));
        matcher_commit(r->matcher);
    }
}

static int ascending(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static void measure(bench *b, const workload *w, int n_rows)
{
    reply replies[BATCH] = {0};
    double step_us[N_STEPS], total_us = 0;
    int32_t n_requests = 0;
    b->n_fresh = 0;
    b->pool = matcher_pool_create(b->tokens, b->masks);
    for (int step = 0; step < N_STEPS; step++) {
        double start_us = cpu_us();
        mask_cache_begin_step(b->masks);
        for (reply *r = replies; r < replies + MIN(BATCH, 1 + step); r++) {
            if (!r->matcher || r->at == b->document.count) {
                /* An opener that is never asked for makes the same grammar a stranger to the pool. */
                matcher_spec spec = {b->grammar.data,
                                     b->grammar.length,
                                     {&b->end_token, 1},
                                     w->shared ? NO_OPENER : n_requests++};
                matcher_close(r->matcher);
                r->matcher = matcher_open(b->pool, &spec, &(error){0});
                r->at = 0;
                CHECK(r->matcher);
            }
            advance(b, r, n_rows);
        }
        total_us += step_us[step] = cpu_us() - start_us;
    }
    qsort(step_us, N_STEPS, sizeof *step_us, ascending);
    printf("%-24s %4d %9.1f %9.1f %10.1f\n", w->name, n_rows, total_us / N_STEPS, step_us[N_STEPS * 99 / 100],
           (double)b->n_fresh / N_STEPS);
    for (int i = 0; i < BATCH; i++)
        matcher_close(replies[i].matcher);
    matcher_pool_free(b->pool);
}

int main(int argc, char **argv)
{
    error err;
    tokenizer *t = argc > 1 ? tokenizer_load(argv[1], &err) : NULL;
    if (argc > 1 && !t) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    bench b = {.tokens = t ? token_index_of(t, tokenizer_size(t) + 1) : make_up_vocabulary()};
    int vocab = token_index_vocab(b.tokens);
    b.end_token = vocab - 1;
    b.masks = mask_cache_create(N_SLOTS, vocab);
    b.staging = xcalloc(CEIL_DIV(vocab, 32), sizeof *b.staging);
    split_document(&b);
    printf("%d tokens; %d replies of %zu tokens\n%-24s rows   mean us    p99 us  new masks\n", vocab, BATCH,
           b.document.count, "");
    for (size_t i = 0; i < COUNT_OF(WORKLOADS); i++) {
        build_grammar(&b, &WORKLOADS[i]);
        measure(&b, &WORKLOADS[i], 1);
        measure(&b, &WORKLOADS[i], 4);
    }
    buf_free(&b.grammar);
    vec_free(&b.document);
    free(b.staging);
    mask_cache_free(b.masks);
    token_index_free(b.tokens);
    tokenizer_free(t);
    return 0;
}
