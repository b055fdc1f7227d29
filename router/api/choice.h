/* One choice of a reply, built a token at a time, so that nothing in it depends on how workers group tokens
 * or on whether it is streamed. */
#pragma once

#include "router/api/reply_format.h"

/* What has been committed and not yet written. */
typedef struct {
    buf text;
    token_vec tokens;
    VEC(scored_token) scores; /* if asked for; for each token, its own and then the top ones */
    token_vec text_offsets;   /* with the scores: the characters before each token */
} choice_piece;

typedef struct {
    const api_request *request;
    const tokenizer *tokenizer;
    text_stream stream;
    choice_piece piece;
    const char *finish_reason; /* NULL until it ends */
    uint32_t n_tokens, cached_tokens, accepted_drafts, rejected_drafts;
} choice;

void choice_init(choice *c, const api_request *request, const tokenizer *t);
void choice_free(choice *c);

/* Commits tokens up to the first ending. */
void choice_add(choice *c, const Wire__Output *output);

void choice_clear_piece(choice *c);
