/* What a POST route does with its body. A route hands one of these to call_start. */
#pragma once

#include "router/api/reply_format.h"

typedef struct {
    /* Optional; any thread. Makes the chat-completions request that `body` stands for, which the caller owns,
     * or returns NULL having set `body->err`. Whatever it leaves in `*kept` becomes the request's `kept`. */
    json_t *(*translate)(const served_model *m, const fields *body, json_t **kept);

    /* For a route that generates nothing; any thread. Appends the whole reply to the translated request. */
    bool (*answer)(const served_model *m, const fields *request, buf *out);

    /* Or, for one that only tells of a prompt; any thread. The prompt's images are placed between the two. */
    bool (*read_prompt)(const served_model *m, const fields *request, api_prompt *out);
    void (*report)(const token_vec *prompt, uint32_t max_context, buf *out);

    api_kind kind;              /* of a route that generates */
    const reply_format *format; /* other routes use only its `write_error` */
} api_endpoint;

extern const api_endpoint CHAT_ENDPOINT, TEXT_ENDPOINT, TOKENIZE_ENDPOINT, DETOKENIZE_ENDPOINT;

/* What came of a body: a request to generate for, or else an answer. Start from a zeroed one. */
typedef struct {
    api_request *request;
    api_prompt reported;
    buf answer;
} api_reading;

void api_reading_free(api_reading *reading);

/* The one prompt that may have images. */
static inline api_prompt *api_reading_prompt(api_reading *reading)
{
    return reading->request ? &reading->request->prompts.items[0] : &reading->reported;
}

/* Any thread. Time grows with the body's size, so large ones belong off the loop. */
bool api_endpoint_read(const api_endpoint *e, const served_model *m, const buf *body, uint32_t max_context,
                       api_reading *out, api_error *err);

/* Any thread. Completes a reading whose prompt has images, as images_place does. */
bool api_endpoint_place_images(const api_endpoint *e, const served_model *m, uint32_t max_context,
                               api_reading *reading, api_error *err);
