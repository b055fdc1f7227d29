/* Shows text from a model or a server without letting it drive the terminal. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

typedef enum { TEXT_ONE_LINE, TEXT_MANY_LINES } text_layout;

/* Appends UTF-8 text with its control characters spelled out, as in \x1b. Many lines keep newlines and tabs,
 * and lose carriage returns. */
void terminal_escape(buf *out, const char *text, size_t length, text_layout layout);

/* One line on standard error. */
void terminal_print_error(const error *err);

/* Fails if any of what was printed to standard output could not be written. */
bool terminal_flush(error *err);
