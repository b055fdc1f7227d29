/* A reply, made from workers' outputs and told to a format. It does no I/O. */
#pragma once

#include "router/api/reply_format.h"

typedef struct reply reply;

reply *reply_create(const reply_format *format, const reply_origin *origin);
void reply_free(reply *r);

/* Adds to a choice that has not ended, and appends what is now to be sent, if anything. True if the choice
 * has ended. */
bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out);

/* Before a choice's first output, if api_request_scores_prompt says that it needs them. */
void reply_add_prompt_scores(reply *r, size_t index, const Wire__PromptScores *scores);

const reply_usage *reply_usage_so_far(const reply *r);

/* Of a choice that has ended. */
reply_cause reply_cause_of(const reply *r, size_t index);

/* Once true, reply_add has appended the last of the reply. */
bool reply_is_complete(const reply *r);

/* Appends the events that end a stream that cannot go on. */
void reply_fail_stream(reply *r, const api_error *err, buf *out);
