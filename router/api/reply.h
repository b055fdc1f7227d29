/* A reply in OpenAI's format, whole or as server-sent events, made from workers' outputs. It does no I/O. */
#pragma once

#include "router/api/request.h"

typedef struct reply reply;

/* `request` and `t` outlive the reply; `t` may be NULL. */
reply *reply_create(const api_request *request, const tokenizer *t, uint64_t id, int64_t created_s);
void reply_free(reply *r);

/* Adds to a choice that has not ended, and appends what is now to be sent, if anything. True if the choice
 * has ended. */
bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out);

/* Once true, reply_add has appended the last of the reply. */
bool reply_is_complete(const reply *r);

/* The events that end a stream that cannot go on. */
void reply_write_stream_error(const api_error *err, buf *out);
