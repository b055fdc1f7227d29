/* A chat's messages, put together from blocks or items. What one role says in a row becomes one message. */
#pragma once

#include "router/api/content.h"

/* Start from {.messages = json_array()}. It takes its own references to what it is given. */
typedef struct {
    json_t *messages;
    const char *role; /* of the open turn; NULL if there is none */
    chat_content content;
    buf reasoning;
    json_t *calls;
} transcript;

/* `role` is a constant, and `text` is UTF-8. */
void transcript_say(transcript *t, const char *role, const char *text, size_t length);
void transcript_think(transcript *t, const char *text, size_t length);

/* Empties `said`. */
void transcript_add(transcript *t, const char *role, chat_content *said);

/* `arguments` is an object, its text, or NULL. */
void transcript_call(transcript *t, const json_t *id, const json_t *name, const json_t *arguments);

/* Empties `result`. */
void transcript_result(transcript *t, const json_t *id, chat_content *result);

void transcript_end_turn(transcript *t);

/* Whether the last turn is the assistant's and has no calls. */
bool transcript_ends_in_reply(const transcript *t);

/* Frees it, and gives the caller its messages. */
json_t *transcript_finish(transcript *t);
