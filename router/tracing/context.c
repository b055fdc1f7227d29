#include "router/tracing/context.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

/* VERSION-TRACE-PARENT-FLAGS */
enum { TRACE_AT = 3, PARENT_AT = 36, FLAGS_AT = 53, END_AT = 55 };

static bool is_hex(const char *text, size_t n_digits)
{
    return strspn(text, "0123456789abcdef") == n_digits;
}

static bool is_id(const char *text, size_t n_digits)
{
    return is_hex(text, n_digits) && strspn(text, "0") < n_digits && text[n_digits] == '-';
}

trace_context trace_context_read(const char *traceparent)
{
    const char *t = traceparent;
    trace_context c = {0};
    if (!t || !is_hex(t, 2) || t[2] != '-' || strncmp(t, "ff", 2) == 0 || !is_id(t + TRACE_AT, 32) ||
        !is_id(t + PARENT_AT, 16) || !is_hex(t + FLAGS_AT, 2))
        return c;
    /* Later versions may add fields. */
    if (t[END_AT] && (t[END_AT] != '-' || strncmp(t, "00", 2) == 0))
        return c;
    memcpy(c.trace_id, t + TRACE_AT, 32);
    memcpy(c.parent_id, t + PARENT_AT, 16);
    c.sampled = strtoul(t + FLAGS_AT, NULL, 16) & 1;
    return c;
}

trace_context trace_context_start(void)
{
    trace_context c = {.sampled = true};
    snprintf(c.trace_id, sizeof c.trace_id, "%016" PRIx64 "%016" PRIx64, random_id(), random_id());
    return c;
}
