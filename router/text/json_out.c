#include "router/text/json_out.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

static void write_escape(buf *out, uint8_t byte)
{
    static const char BRIEF[] = {['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['"'] = '"', ['\\'] = '\\'};
    static const char HEX[] = "0123456789abcdef";
    if (BRIEF[byte])
        buf_append(out, (char[]){'\\', BRIEF[byte]}, 2);
    else
        buf_append(out, (char[]){'\\', 'u', '0', '0', HEX[byte >> 4], HEX[byte & 15]}, 6);
}

/* The length of U+0085, U+2028 or U+2029 at the start of `text`, or 0. JSON allows them, but some clients
 * split an event stream's lines there. */
static size_t line_separator_length(const uint8_t *text, size_t length)
{
    if (text[0] == 0xc2 && length >= 2 && text[1] == 0x85)
        return 2;
    return text[0] == 0xe2 && length >= 3 && text[1] == 0x80 && (text[2] | 1) == 0xa9 ? 3 : 0;
}

void json_out_characters(buf *out, const char *text, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)text;
    size_t written = 0;
    for (size_t i = 0; i < length; i++) {
        size_t separator = line_separator_length(bytes + i, length - i);
        if (!separator && bytes[i] >= ' ' && bytes[i] != '"' && bytes[i] != '\\')
            continue;
        buf_append(out, text + written, i - written);
        if (separator) {
            i += separator - 1;
            buf_append_text(out, separator == 2 ? "\\u0085" : bytes[i] == 0xa8 ? "\\u2028" : "\\u2029");
        } else {
            write_escape(out, bytes[i]);
        }
        written = i + 1;
    }
    buf_append(out, text + written, length - written);
}

void json_out_string(buf *out, const char *text, size_t length)
{
    buf_append_byte(out, '"');
    json_out_characters(out, text, length);
    buf_append_byte(out, '"');
}

void json_out_text(buf *out, const char *text)
{
    if (!text) {
        buf_append_text(out, "null");
        return;
    }
    buf repaired = {0};
    utf8_repair(text, strlen(text), &repaired);
    json_out_string(out, buf_text(&repaired), repaired.length);
    buf_free(&repaired);
}

void json_out_integer(buf *out, int64_t value)
{
    char digits[24], *end = digits + sizeof digits, *first = end;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do
        *--first = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0)
        *--first = '-';
    buf_append(out, first, end - first);
}

void json_out_integers(buf *out, const int32_t *values, size_t count)
{
    buf_append_byte(out, '[');
    for (size_t i = 0; i < count; i++) {
        json_out_separator(out, i);
        json_out_integer(out, values[i]);
    }
    buf_append_byte(out, ']');
}

void json_out_logprob(buf *out, float value)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", isfinite(value) ? fmaxf(value, -9999.0f) : -9999.0f);
    buf_append_text(out, digits);
    if (!strpbrk(digits, ".e"))
        buf_append_text(out, ".0");
}
