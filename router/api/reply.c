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
    bool begun, complete;

    VEC(size_t) due; /* choices with something to tell, in turn */
    size_t untold_bytes;
    bool is_stepping; /* the format has not finished with `told`, which is of `told_choice` */
    size_t told_choice;
    reply_tokens told;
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
    vec_free(&r->due);
    reply_tokens_free(&r->told);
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
    c->is_due = false;
    r->untold_bytes -= choice_untold_bytes(c);
    choice_hand_over(c, &r->told);
    r->told_choice = index;
}

/* A reply that is not streamed says nothing until all its choices have ended, since any may yet fail. */
static void note_due(reply *r, size_t index)
{
    choice *c = &r->choices[index];
    if (!r->request->stream) {
        for (size_t i = 0; r->n_ended == r->n_choices && i < r->n_choices; i++)
            vec_push(&r->due, i);
    } else if (!c->is_due &&
               (c->ended || c->said.list.count || c->tokens.tokens.count >= MAX_SILENT_TOKENS)) {
        c->is_due = true;
        vec_push(&r->due, index);
    }
}

bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out)
{
    choice *c = &r->choices[index];
    bool first = !c->n_tokens;
    r->untold_bytes -= choice_untold_bytes(c);
    choice_add(c, output, &r->usage);
    r->untold_bytes += choice_untold_bytes(c);
    if (first)
        r->usage.cached = count_cached(r);
    r->n_ended += c->ended;
    note_due(r, index);
    if (out)
        reply_write(r, out);
    return c->ended;
}

void reply_write(reply *r, buf *out)
{
    const reply_format *format = r->format;
    while (reply_has_more(r) && out->length < REPLY_SLICE_BYTES) {
        if (!r->is_stepping) {
            tell(r, r->due.items[0], out);
            vec_remove(&r->due, 0);
        }
        r->is_stepping = format->step && !format->step(r->writer, r->told_choice, &r->told, &r->usage, out);
        if (!r->is_stepping)
            reply_tokens_clear(&r->told);
    }
    if (!r->complete && r->n_ended == r->n_choices && !reply_has_more(r)) {
        format->end(r->writer, &r->usage, out);
        r->complete = true;
    }
}

bool reply_has_more(const reply *r)
{
    return r->is_stepping || r->due.count;
}

bool reply_is_cut(const reply *r)
{
    return r->is_stepping || (r->begun && !r->request->stream);
}

size_t reply_untold_bytes(const reply *r)
{
    return r->untold_bytes + r->told.tokens.count * choice_token_bytes(r->request);
}

void reply_add_prompt_scores(reply *r, size_t index, const Wire__PromptScores *scores)
{
    if (api_request_lists_prompt_scores(r->request, index))
        echo_list_scores(&r->choices[index], scores);
    if (r->request->echo)
        echo_prompt(&r->choices[index], scores);
    r->untold_bytes += choice_untold_bytes(&r->choices[index]);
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
    return r->complete;
}

void reply_fail_stream(reply *r, const api_error *err, buf *out)
{
    r->format->fail_stream(r->writer, err, out);
}
