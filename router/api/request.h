/* A chat or text completion request, validated and tokenized. Any thread may read one from a body. */
#pragma once

#include "router/api/known_fields.h"
#include "router/api/prompt.h"
#include "router/api/sampling.h"
#include "router/api/shape.h"
#include "router/text/text_stream.h"

enum { MAX_CHOICES = 4096 }; /* prompts times n */

typedef enum { API_CHAT, API_TEXT } api_kind;

typedef struct {
    api_kind kind;
    char *model_name;
    json_t *kept; /* by an endpoint's translator, for its reply format; may be NULL */
    VEC(api_prompt) prompts;
    int n; /* choices for each prompt */

    Wire__Sampling sampling;      /* without a seed; max_tokens 0 means to the end of the context */
    const char *max_tokens_field; /* NULL if the request set no limit */
    buf cache_salt;
    int64_t priority;

    reply_shape shape;
    stop_set stops;
    bool echo, echo_only;             /* with the latter, the one token that a worker draws is dropped */
    int n_top_shown, n_top_of_prompt; /* of the sampling's top_logprobs; -1 gives no scores at all */
    bool skip_special_tokens, return_token_ids, tokens_as_ids;
    bool stream, include_usage, continuous_usage;
    char ignored_fields[IGNORED_FIELDS_SIZE];

    size_t held_bytes;   /* of memory, beyond what its body's size accounts for */
    size_t echoed_bytes; /* of its own text that the reply repeats */
} api_request;

api_request *api_request_read(const served_model *m, api_kind kind, const fields *request);
void api_request_free(api_request *r);

/* Whether each prompt is shorter than `max_context` tokens. */
bool api_request_has_room(const api_request *r, uint32_t max_context, api_error *err);

/* A chat's limit is a ceiling, as clients send one large limit whatever the prompt. This drops one that the
 * context would cut. */
void api_request_loosen_limit(api_request *r, uint32_t max_context);

/* Whether each prompt and its reply fit in `max_context` tokens, and all of them in the budget. */
bool api_request_fits(const api_request *r, uint32_t max_context, api_error *err);

static inline size_t api_request_n_choices(const api_request *r)
{
    return r->prompts.count * (size_t)r->n;
}

static inline const api_prompt *api_request_prompt(const api_request *r, size_t choice)
{
    return &r->prompts.items[choice / (size_t)r->n];
}

/* Whether `prompt_logprobs` follows this choice. A chat has it once, after the last. */
static inline bool api_request_lists_prompt_scores(const api_request *r, size_t choice)
{
    return r->n_top_of_prompt >= 0 && (r->kind == API_TEXT || choice + 1 == (size_t)r->n);
}

/* Whether the reply needs the log-probabilities of this choice's prompt. */
static inline bool api_request_scores_prompt(const api_request *r, size_t choice)
{
    bool wanted = (r->echo && r->n_top_shown >= 0) || api_request_lists_prompt_scores(r, choice);
    return wanted && api_request_prompt(r, choice)->tokens.count > 1;
}

/* For a request that fits. The result points into `r`. */
Wire__Sampling api_request_sampling(const api_request *r, size_t choice, uint32_t max_context);
