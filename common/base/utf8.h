/* Checking, walking and writing UTF-8. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"

enum { UTF8_MAX_BYTES = 4, UTF8_REPLACEMENT = 0xfffd };

typedef struct {
    const char *data;
    size_t length;
} text_span;

/* Whether a byte is any but the first of a character. */
static inline bool utf8_continues(uint8_t byte)
{
    return (byte & 0xc0) == 0x80;
}

/* The length of the longest prefix that is UTF-8. */
size_t utf8_valid_length(text_span text);

bool utf8_is_valid(text_span text);

/* 3 if the text starts with a byte order mark, and else 0. */
size_t utf8_mark_length(text_span text);

/* The length of `text` without an unfinished last character, for text that was cut to fit. */
size_t utf8_whole_length(text_span text);

size_t utf8_count_characters(const char *text, size_t length);

/* The code point at, or before, byte `*at`, which moves over it. Broken bytes give UTF8_REPLACEMENT. */
int32_t utf8_next(text_span text, size_t *at);
int32_t utf8_previous(text_span text, size_t *at);

/* Returns how many bytes it wrote. */
size_t utf8_encode(int32_t code, char *out);
void utf8_append(buf *out, int32_t code);

/* Turns any bytes into UTF-8, as Python's errors="replace" does, however they are split. A zeroed one is at
 * the start of a text. */
typedef struct {
    uint8_t pending[UTF8_MAX_BYTES], n_pending;
} utf8_decoder;

/* Appends whole characters, and holds back the start of an unfinished one. */
void utf8_decode(utf8_decoder *d, const char *bytes, size_t length, buf *out);
void utf8_finish(utf8_decoder *d, buf *out);

/* Both of those, for a whole text. */
void utf8_repair(const char *bytes, size_t length, buf *out);
