#include "router/api/choice.h"

#include "base/macros.h"
#include "router/text/token_text.h"

void choice_init(choice *c, const api_request *request, const tokenizer *t)
{
    *c = (choice){.request = request, .tokenizer = t, .stream = {.stops = &request->stops}};
}

void choice_free(choice *c)
{
    text_stream_free(&c->stream);
    buf_free(&c->piece.text);
    vec_free(&c->piece.tokens);
    vec_free(&c->piece.scores);
    vec_free(&c->piece.text_offsets);
}

static void keep_token(choice *c, const Wire__Output *output, size_t index)
{
    choice_piece *piece = &c->piece;
    int32_t n_top = c->request->sampling.top_logprobs;
    c->n_tokens++;
    vec_push(&piece->tokens, output->tokens[index]);
    if (n_top < 0)
        return;
    vec_push(&piece->text_offsets, (int32_t)c->stream.n_characters);
    vec_push(&piece->scores, (scored_token){output->tokens[index], output->logprobs[index]});
    for (size_t i = index * n_top; i < (index + 1) * n_top; i++)
        vec_push(&piece->scores, (scored_token){output->top_tokens[i], output->top_logprobs[i]});
}

static bool may_stop(const choice *c)
{
    return c->n_tokens > c->request->sampling.min_tokens;
}

/* True if it completes a stop string. */
static bool add_text(choice *c, int32_t id)
{
    token_text token;
    token_text_read(c->tokenizer, id, &token);
    if (token.special && c->request->skip_special_tokens)
        return false;
    return text_stream_push(&c->stream, token.bytes, token.length, may_stop(c), &c->piece.text);
}

void choice_add(choice *c, const Wire__Output *output)
{
    CHECK(!c->finish_reason);
    if (!c->n_tokens)
        c->cached_tokens = output->cached_tokens;
    bool ends_with_stop_token = output->finish == WIRE__FINISH__FINISH_STOP, met_stop_string = false;
    size_t n_kept = 0;
    while (n_kept < output->n_tokens && !met_stop_string) {
        keep_token(c, output, n_kept++);
        if (n_kept < output->n_tokens || !ends_with_stop_token)
            met_stop_string = add_text(c, output->tokens[n_kept - 1]);
    }
    c->accepted_drafts += MIN(output->accepted_drafts, n_kept);
    if (met_stop_string) {
        c->finish_reason = "stop";
        return;
    }
    c->rejected_drafts += output->rejected_drafts;
    if (output->finish != WIRE__FINISH__FINISH_NONE) {
        met_stop_string = text_stream_finish(&c->stream, may_stop(c), &c->piece.text);
        c->finish_reason = ends_with_stop_token || met_stop_string ? "stop" : "length";
    }
}

void choice_clear_piece(choice *c)
{
    buf_truncate(&c->piece.text, 0);
    c->piece.tokens.count = c->piece.scores.count = c->piece.text_offsets.count = 0;
}
