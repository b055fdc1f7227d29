/* How a reply is written for one family of clients. A format is told what the model says, in order and
 * already parsed, by the same calls whether or not the reply is streamed. A streamed format appends events to
 * `out`, which is sent after each step of the model. A whole one is told nothing until every choice has
 * ended, and then of each in order; what it appends is its body. Loop thread only. The calls come for every
 * token, so they build no trees.
 *
 *     create, begin, (reasoning | content | call_start call_arguments* call_end | step)*, finish, step, end
 *
 * Choices interleave, and each has its own `finish`; with "n": 1 and one prompt, `choice` is always 0.
 * Reasoning precedes all else, and content may come before, between and after calls. */
#pragma once

#include "router/api/request.h"

/* Writing this much takes the loop a few milliseconds. */
enum { REPLY_SLICE_BYTES = 256 << 10 };

/* All of it outlives the writer, but the struct itself does not. */
typedef struct {
    const api_request *request; /* `stream`, `model_name`, `prompts`, `kept`, ... */
    const tokenizer *tokenizer; /* may be NULL */
    uint64_t id;                /* random */
    int64_t created_s;
    const char *fingerprint; /* of the weights and the numeric class; empty until `begin` */
} reply_origin;

/* So far, over all choices. `cached` is part of `prompt`, and `reasoning` is part of `completion`. */
typedef struct {
    size_t prompt, cached, completion, reasoning, accepted_drafts, rejected_drafts;
} reply_usage;

typedef enum {
    ENDED_BY_MODEL,
    ENDED_BY_STOP_STRING,
    ENDED_WITH_CALLS, /* by the model, after at least one whole call */
    ENDED_BY_LENGTH,  /* or otherwise inside a call, which then gets no `call_end` */
} reply_cause;

typedef struct {
    reply_cause cause;
    const char *stop_string; /* the one that matched; belongs to the request */
    size_t stop_length;
} reply_ending;

typedef struct {
    size_t index;     /* among its choice's calls */
    const char *id;   /* 24 letters and digits, to which a format adds its prefix */
    const char *name; /* UTF-8; like `id`, valid during the call only */
} reply_call;

typedef struct {
    int32_t token;
    float logprob;
} scored_token;

typedef VEC(scored_token) score_vec;

/* The tokens behind what a choice has said since its last `step`. */
typedef struct {
    token_vec tokens;
    score_vec scores;        /* if asked for; for each token, its own and then the top ones */
    token_vec text_offsets;  /* with the scores: the characters before each token */
    size_t n_echoed;         /* leading tokens that are the prompt's; the first of them has no score */
    score_vec prompt_scores; /* for `prompt_logprobs`: as `scores`, from the prompt's second token on */
} reply_tokens;

/* `text` is whole UTF-8 characters, is never empty, and may hold NUL. */
typedef void reply_text(void *writer, size_t choice, const char *text, size_t length, buf *out);

/* Members marked optional may be NULL. */
typedef struct {
    void *(*create)(const reply_origin *origin);
    void (*destroy)(void *writer); /* at any point */

    /* Optional. Comes with the first output, not before: clients time the first event. */
    void (*begin)(void *writer, const reply_usage *usage, buf *out);

    reply_text *reasoning, *content;
    void (*call_start)(void *writer, size_t choice, const reply_call *call, buf *out);
    reply_text
        *call_arguments; /* a whole call's join to a JSON object, unless the model wrote a broken one */
    void (*call_end)(void *writer, size_t choice, buf *out); /* optional */
    void (*finish)(void *writer, size_t choice, const reply_ending *ending, buf *out);

    /* Optional. Closes a run of the calls above, and brings their tokens and log-probabilities. A whole reply
     * has one for each choice, after `finish`. Once `out` has REPLY_SLICE_BYTES it may return false, and is
     * then called again for the same tokens before any other call. */
    bool (*step)(void *writer, size_t choice, const reply_tokens *tokens, const reply_usage *usage, buf *out);

    void (*end)(void *writer, const reply_usage *usage, buf *out);

    /* Sent while a stream is silent, maybe before `begin`. NULL sends a comment line. */
    const char *keep_alive;

    /* The body of a refusal. Any thread. */
    void (*write_error)(const api_error *err, buf *out);

    /* The last events of a stream that cannot go on, maybe before `begin`. */
    void (*fail_stream)(void *writer, const api_error *err, buf *out);
} reply_format;

extern const reply_format OPENAI_FORMAT;
