#include "router/api/json_repair.h"

#include <ctype.h>
#include <string.h>

enum { ESCAPE_BYTES = sizeof "\\ud800" - 1 };

/* Whether an escape starts here whose code begins with D and then one of `digits`. */
static bool is_surrogate(const char *at, const char *end, const char *digits)
{
    return end - at >= ESCAPE_BYTES && !memcmp(at, "\\u", 2) && tolower((uint8_t)at[2]) == 'd' && at[3] &&
           strchr(digits, tolower((uint8_t)at[3])) && isxdigit((uint8_t)at[4]) && isxdigit((uint8_t)at[5]);
}

typedef struct {
    const char *copied, *end; /* what precedes `copied` is in `out`, or dropped */
    buf *out;
} repair;

static void replace(repair *r, const char *at, size_t length, const char *text)
{
    buf_append(r->out, r->copied, (size_t)(at - r->copied));
    buf_append_text(r->out, text);
    r->copied = at + length;
}

/* From after the opening quote to after the closing one. */
static const char *pass_string(repair *r, const char *at)
{
    while (at < r->end && *at != '"') {
        if (*at != '\\') {
            at++;
        } else if (is_surrogate(at, r->end, "89ab") && is_surrogate(at + ESCAPE_BYTES, r->end, "cdef")) {
            at += 2 * ESCAPE_BYTES;
        } else {
            if (is_surrogate(at, r->end, "89abcdef"))
                replace(r, at, ESCAPE_BYTES, "\\ufffd");
            at += at + 1 < r->end ? 2 : 1;
        }
    }
    return at + (at < r->end);
}

static const char *pass_number(repair *r, const char *start)
{
    const char *limit = *start == '-' ? "-9223372036854775808" : "9223372036854775807", *at = start + 1;
    bool whole = true;
    for (; at < r->end && *at && strchr("0123456789+-.eE", *at); at++)
        whole &= isdigit((uint8_t)*at) != 0;
    size_t length = (size_t)(at - start);
    if (whole && (length > strlen(limit) || (length == strlen(limit) && memcmp(start, limit, length) > 0)))
        replace(r, at, 0, ".0");
    return at;
}

bool json_repair(text_span text, buf *out)
{
    repair r = {.copied = text.data + utf8_mark_length(text), .end = text.data + text.length, .out = out};
    for (const char *at = r.copied; at < r.end;) {
        if (*at == '"')
            at = pass_string(&r, at + 1);
        else
            at = *at == '-' || isdigit((uint8_t)*at) ? pass_number(&r, at) : at + 1;
    }
    if (r.copied == text.data)
        return false;
    replace(&r, r.end, 0, "");
    return true;
}
