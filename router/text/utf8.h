/* Turns any bytes into UTF-8, as Python's errors="replace" does, however they are split. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"

/* A zeroed one is at the start of a text. */
typedef struct {
    uint8_t pending[4], n_pending;
} utf8_decoder;

/* Appends whole characters, and holds back the start of an unfinished one. */
void utf8_decode(utf8_decoder *d, const char *bytes, size_t length, buf *out);
void utf8_finish(utf8_decoder *d, buf *out);

/* Both of those, for a whole text. */
void utf8_repair(const char *bytes, size_t length, buf *out);

size_t utf8_count_characters(const char *text, size_t length);
