/* A reply, made from workers' outputs and told to a format. It does no I/O. */
#pragma once

#include "router/api/reply_format.h"

typedef struct reply reply;

reply *reply_create(const reply_format *format, const reply_origin *origin);
void reply_free(reply *r);

/* Adds to a choice that has not ended, and then does reply_write unless `out` is NULL. True if the choice has
 * ended. */
bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out);

/* Appends what is now to be sent, if anything, but stops soon after `out` has REPLY_SLICE_BYTES. The rest
 * waits in a form that is about a tenth the size of its JSON. */
void reply_write(reply *r, buf *out);

/* Whether reply_write would append anything. */
bool reply_has_more(const reply *r);

/* Whether the last slice ended inside a body or an event, so that nothing else can be sent. */
bool reply_is_cut(const reply *r);

/* The memory of what has been added and not yet written. */
size_t reply_untold_bytes(const reply *r);

/* Before a choice's first output, if api_request_scores_prompt says that it needs them. */
void reply_add_prompt_scores(reply *r, size_t index, const Wire__PromptScores *scores);

const reply_usage *reply_usage_so_far(const reply *r);

/* Of a choice that has ended. */
reply_cause reply_cause_of(const reply *r, size_t index);

/* Once true, the last of the reply has been appended. */
bool reply_is_complete(const reply *r);

/* Appends the events that end a stream that cannot go on, and is not cut. */
void reply_fail_stream(reply *r, const api_error *err, buf *out);
