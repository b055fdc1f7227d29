#include "router/api/choice.h"

#include "base/macros.h"
#include "router/text/token_text.h"

void choice_init(choice *c, const api_request *request, size_t index, const tokenizer *t)
{
    *c = (choice){.request = request,
                  .prompt = api_request_prompt(request, index),
                  .tokenizer = t,
                  .stream = {.stops = &request->stops}};
}

void choice_free(choice *c)
{
    text_stream_free(&c->stream);
    buf_free(&c->text);
    pieces_free(&c->said);
    vec_free(&c->tokens.tokens);
    vec_free(&c->tokens.scores);
    vec_free(&c->tokens.text_offsets);
}

static void keep_token(choice *c, const Wire__Output *output, size_t index)
{
    reply_tokens *kept = &c->tokens;
    int32_t n_top = c->request->sampling.top_logprobs;
    c->n_tokens++;
    vec_push(&kept->tokens, output->tokens[index]);
    if (n_top < 0)
        return;
    vec_push(&kept->text_offsets, (int32_t)c->stream.n_characters);
    vec_push(&kept->scores, (scored_token){output->tokens[index], output->logprobs[index]});
    for (size_t i = index * n_top; i < (index + 1) * n_top; i++)
        vec_push(&kept->scores, (scored_token){output->top_tokens[i], output->top_logprobs[i]});
}

static bool may_stop(const choice *c)
{
    return c->n_tokens > c->request->sampling.min_tokens;
}

static void pass_text_on(choice *c)
{
    pieces_add(&c->said, PIECE_CONTENT, c->text.data, c->text.length);
    buf_truncate(&c->text, 0);
}

static void add_text(choice *c, int32_t id)
{
    token_text token;
    token_text_read(c->tokenizer, id, &token);
    if (token.special && c->request->skip_special_tokens)
        return;
    text_stream_push(&c->stream, token.bytes, token.length, may_stop(c), &c->text);
    pass_text_on(c);
}

static void end(choice *c, reply_cause cause)
{
    const stop_string *stop = c->stream.stopped_by;
    c->ended = true;
    c->ending = stop ? (reply_ending){ENDED_BY_STOP_STRING, stop->text, stop->length}
                     : (reply_ending){.cause = cause};
}

void choice_add(choice *c, const Wire__Output *output, reply_usage *usage)
{
    CHECK(!c->ended);
    if (!c->n_tokens)
        c->cached_tokens = output->cached_tokens;
    bool ends_with_stop_token = output->finish == WIRE__FINISH__FINISH_STOP;
    size_t n_kept = 0;
    while (n_kept < output->n_tokens && !c->stream.stopped_by) {
        keep_token(c, output, n_kept++);
        if (n_kept < output->n_tokens || !ends_with_stop_token)
            add_text(c, output->tokens[n_kept - 1]);
    }
    usage->completion += n_kept;
    usage->accepted_drafts += MIN(output->accepted_drafts, n_kept);
    if (c->stream.stopped_by) {
        end(c, ENDED_BY_STOP_STRING);
        return;
    }
    usage->rejected_drafts += output->rejected_drafts;
    if (output->finish != WIRE__FINISH__FINISH_NONE) {
        text_stream_finish(&c->stream, may_stop(c), &c->text);
        pass_text_on(c);
        end(c, ends_with_stop_token ? ENDED_BY_MODEL : ENDED_BY_LENGTH);
    }
}

void choice_clear(choice *c)
{
    pieces_clear(&c->said);
    c->tokens.tokens.count = c->tokens.scores.count = c->tokens.text_offsets.count = c->tokens.n_echoed = 0;
}
