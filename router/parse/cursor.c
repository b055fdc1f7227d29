#include "router/parse/cursor.h"

#include <string.h>

#include "base/macros.h"

enum { MAX_BLANKS = 256, MAX_NAME_BYTES = 256 };

verdict cursor_take_exact(cursor *c, const char *text)
{
    size_t length = strlen(text);
    if (memcmp(c->at, text, MIN(length, cursor_length(*c))) != 0)
        return MATCH_NO;
    if (cursor_length(*c) < length)
        return MATCH_UNDECIDED;
    c->at += length;
    return MATCH_YES;
}

verdict cursor_take(cursor *c, const char *pattern)
{
    const char *at = c->at;
    for (; *pattern; pattern++) {
        if (is_blank(*pattern))
            continue;
        for (size_t n_blanks = 0; at < c->end && is_blank(*at); at++)
            if (++n_blanks > MAX_BLANKS)
                return MATCH_NO;
        if (at == c->end)
            return MATCH_UNDECIDED;
        if (*at++ != *pattern)
            return MATCH_NO;
    }
    c->at = at;
    return MATCH_YES;
}

verdict cursor_take_name(cursor *c, const char *ends, cursor *name)
{
    const char *at = c->at;
    for (; at < c->end && (unsigned char)*at >= ' ' && !strchr(ends, *at); at++)
        if (at - c->at == MAX_NAME_BYTES)
            return MATCH_NO;
    if (at == c->end)
        return MATCH_UNDECIDED;
    if (at == c->at)
        return MATCH_NO;
    *name = (cursor){c->at, at};
    c->at = at;
    return MATCH_YES;
}

verdict cursor_sees(cursor c, const char *pattern)
{
    return cursor_take(&c, pattern);
}

verdict cursor_sees_either(cursor c, const char *pattern, const char *other)
{
    verdict first = cursor_sees(c, pattern), second = cursor_sees(c, other);
    return MAX(first, second);
}

cursor cursor_trim(cursor c)
{
    while (c.at < c.end && is_blank(*c.at))
        c.at++;
    while (c.at < c.end && is_blank(c.end[-1]))
        c.end--;
    return c;
}
