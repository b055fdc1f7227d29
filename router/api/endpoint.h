/* What a POST route does with its body. A route hands one of these to call_start. */
#pragma once

#include "router/api/reply_format.h"

typedef struct {
    /* Optional; any thread. Makes the chat-completions request that `body` stands for, which the caller owns,
     * or returns NULL having set `body->err`. Whatever it leaves in `*kept` becomes the request's `kept`. */
    json_t *(*translate)(const served_model *m, const fields *body, json_t **kept);

    /* For a route that generates nothing; any thread. Appends the whole reply to the translated request. */
    bool (*answer)(const served_model *m, const fields *request, uint32_t max_context, buf *out);

    api_kind kind;              /* without `answer` */
    const reply_format *format; /* with `answer`, only its `write_error` is used */
} api_endpoint;

extern const api_endpoint CHAT_ENDPOINT, TEXT_ENDPOINT, TOKENIZE_ENDPOINT, DETOKENIZE_ENDPOINT;

/* What came of a body: a request to generate for, or else an answer. The caller frees both. */
typedef struct {
    api_request *request;
    buf answer;
} api_reading;

/* Any thread. Time grows with the body's size, so large ones belong off the loop. */
bool api_endpoint_read(const api_endpoint *e, const served_model *m, const buf *body, uint32_t max_context,
                       api_reading *out, api_error *err);
