/* A message's content, put together from pieces: one string or, with images, a list of chat parts. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/buf.h"

/* A zeroed one is empty. */
typedef struct {
    json_t *parts; /* up to the last image; NULL without one */
    buf text;      /* after it */
} chat_content;

/* Appends UTF-8, after `separator` if it follows text. */
void content_add_text(chat_content *c, const char *separator, const char *text, size_t length);

/* Takes the part. */
void content_add_image(chat_content *c, json_t *part);

/* Appends what content_finish made. */
void content_add(chat_content *c, const char *separator, const json_t *finished);

bool content_is_empty(const chat_content *c);

/* Empties it. The caller owns the result. */
json_t *content_finish(chat_content *c);
