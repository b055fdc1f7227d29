/* Matching in text of which more may come. A verdict never changes once it is not MATCH_UNDECIDED, which is
 * what makes parsing independent of how the text is split. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *at, *end;
} cursor;

typedef enum { MATCH_NO, MATCH_UNDECIDED, MATCH_YES } verdict;

static inline bool is_blank(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

/* These move the cursor only with MATCH_YES, and look a bounded way ahead. */
verdict cursor_take_exact(cursor *c, const char *text);

/* White space counts neither in `pattern` nor in the text, and none is taken after the match. */
verdict cursor_take(cursor *c, const char *pattern);

/* The name of a tool or a parameter: what precedes the first byte in `ends`, or a control character. */
verdict cursor_take_name(cursor *c, const char *ends, cursor *name);

/* As cursor_take, but they only look. */
verdict cursor_sees(cursor c, const char *pattern);
verdict cursor_sees_either(cursor c, const char *pattern, const char *other);

/* Without white space at either end. */
cursor cursor_trim(cursor c);

static inline size_t cursor_length(cursor c)
{
    return (size_t)(c.end - c.at);
}
