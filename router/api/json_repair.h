/* JSON that other servers read and Jansson does not. */
#pragma once

#include "base/buf.h"
#include "base/utf8.h"

/* Appends the text without a byte order mark, with U+FFFD for each escape of a lone surrogate, and with each
 * integer beyond 64 bits as a real. False if that changes nothing. */
bool json_repair(text_span text, buf *out);
