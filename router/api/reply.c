#include "router/api/reply.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "base/random.h"
#include "router/api/echo.h"

/* Tokens that give no text yet wait for one that does, but no more than this many. */
enum { MAX_SILENT_TOKENS = 8 };

struct reply {
    const api_request *request;
    const reply_format *format;
    void *writer;
    choice *choices;
    size_t n_choices, n_ended;
    reply_usage usage;
    uint64_t id_state;
    bool begun;
};

reply *reply_create(const reply_format *format, const reply_origin *origin)
{
    reply *r = xcalloc(1, sizeof *r);
    r->request = origin->request;
    r->format = format;
    r->writer = format->create(origin);
    r->id_state = origin->id;
    r->n_choices = api_request_n_choices(r->request);
    r->choices = xcalloc(r->n_choices, sizeof *r->choices);
    for (size_t i = 0; i < r->n_choices; i++)
        choice_init(&r->choices[i], r->request, i, origin->tokenizer);
    for (size_t i = 0; i < r->request->prompts.count; i++)
        r->usage.prompt += r->request->prompts.items[i].tokens.count;
    return r;
}

void reply_free(reply *r)
{
    if (!r)
        return;
    r->format->destroy(r->writer);
    for (size_t i = 0; i < r->n_choices; i++)
        choice_free(&r->choices[i]);
    free(r->choices);
    free(r);
}

/* A prompt counts once, and as cached only as far as it was for all of its choices. */
static size_t count_cached(const reply *r)
{
    size_t n = r->request->n, cached = 0;
    for (size_t first = 0; first < r->n_choices; first += n) {
        size_t hit = api_request_prompt(r->request, first)->tokens.count;
        for (size_t i = first; i < first + n; i++)
            hit = MIN(hit, r->choices[i].cached_tokens);
        cached += hit;
    }
    return cached;
}

static void start_call(reply *r, size_t index, const char *name, size_t length, buf *out)
{
    char id[25], *terminated = xformat("%.*s", (int)length, name);
    uint64_t first = random_next(&r->id_state);
    snprintf(id, sizeof id, "%016" PRIx64 "%08" PRIx32, first, (uint32_t)random_next(&r->id_state));
    r->format->call_start(r->writer, index, &(reply_call){r->choices[index].n_calls++, id, terminated}, out);
    free(terminated);
}

static void tell_piece(reply *r, size_t index, const piece *p, buf *out)
{
    const reply_format *format = r->format;
    const char *text = buf_text(&r->choices[index].said.text) + p->offset;
    switch (p->kind) {
    case PIECE_REASONING:
        format->reasoning(r->writer, index, text, p->length, out);
        break;
    case PIECE_CONTENT:
        format->content(r->writer, index, text, p->length, out);
        break;
    case PIECE_CALL_START:
        start_call(r, index, text, p->length, out);
        break;
    case PIECE_CALL_ARGUMENTS:
        format->call_arguments(r->writer, index, text, p->length, out);
        break;
    case PIECE_CALL_END:
        if (format->call_end)
            format->call_end(r->writer, index, out);
        break;
    }
}

static void tell(reply *r, size_t index, buf *out)
{
    const reply_format *format = r->format;
    choice *c = &r->choices[index];
    if (!r->begun && format->begin)
        format->begin(r->writer, &r->usage, out);
    r->begun = true;
    for (size_t i = 0; i < c->said.list.count; i++)
        tell_piece(r, index, &c->said.list.items[i], out);
    if (c->ended)
        format->finish(r->writer, index, &c->ending, out);
    if (format->step)
        format->step(r->writer, index, &c->tokens, &r->usage, out);
    choice_clear(c);
}

bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out)
{
    choice *c = &r->choices[index];
    bool first = !c->n_tokens;
    choice_add(c, output, &r->usage);
    if (first)
        r->usage.cached = count_cached(r);
    r->n_ended += c->ended;
    if (c->ended ||
        (r->request->stream && (c->said.list.count || c->tokens.tokens.count >= MAX_SILENT_TOKENS)))
        tell(r, index, out);
    if (reply_is_complete(r))
        r->format->end(r->writer, &r->usage, out);
    return c->ended;
}

void reply_add_prompt_scores(reply *r, size_t index, const Wire__PromptScores *scores)
{
    echo_prompt(&r->choices[index], scores);
}

const reply_usage *reply_usage_so_far(const reply *r)
{
    return &r->usage;
}

reply_cause reply_cause_of(const reply *r, size_t index)
{
    return r->choices[index].ending.cause;
}

bool reply_is_complete(const reply *r)
{
    return r->n_ended == r->n_choices;
}

void reply_fail_stream(reply *r, const api_error *err, buf *out)
{
    r->format->fail_stream(r->writer, err, out);
}
