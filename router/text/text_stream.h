/* A reply's bytes on their way to becoming text: made UTF-8, then cut at the first stop string to end. Only
 * an unfinished character or a possible start of a stop string is held back. */
#pragma once

#include "base/utf8.h"

enum { MAX_STOP_STRINGS = 64, MAX_STOP_BYTES = 4096 };

typedef struct {
    char *text;
    uint16_t *borders; /* [i]: the longest proper prefix of text[0..i] that is also its suffix */
    size_t length;
} stop_string;

/* A zeroed one is empty. Any number of streams may share it. */
typedef struct {
    stop_string items[MAX_STOP_STRINGS];
    size_t count;
    bool kept; /* the stop string stays in the text */
} stop_set;

/* `text` is UTF-8 of 1 to MAX_STOP_BYTES bytes. */
void stop_set_add(stop_set *set, const char *text, size_t length);
void stop_set_free(stop_set *set);

/* Start from {.stops = ...}. */
typedef struct {
    const stop_set *stops;
    utf8_decoder decoder;
    buf held;
    uint16_t n_matched[MAX_STOP_STRINGS];
    size_t n_bytes, n_characters; /* decoded so far, held or not */
    const stop_string *stopped_by;
} text_stream;

/* Appends to `out` the text that is now certain. True if a stop string ended the text, which only happens
 * with `may_stop`; nothing may be pushed after that. */
bool text_stream_push(text_stream *s, const char *bytes, size_t length, bool may_stop, buf *out);

/* Releases what is held, so that no stop string can begin in the text so far. */
void text_stream_restart(text_stream *s, buf *out);

/* As text_stream_push, for the end of the bytes: nothing stays held. */
bool text_stream_finish(text_stream *s, bool may_stop, buf *out);

void text_stream_free(text_stream *s);
