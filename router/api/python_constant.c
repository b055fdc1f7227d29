#include "router/api/python_constant.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

#include "router/parse/cursor.h"

static bool take(cursor *c, const char *text)
{
    return cursor_take_exact(c, text) == MATCH_YES;
}

static bool sees_any(const cursor *c, const char *bytes)
{
    return c->at < c->end && *c->at && strchr(bytes, *c->at);
}

static bool take_line_end(cursor *c)
{
    return take(c, "\r\n") || take(c, "\n") || take(c, "\r");
}

static void skip_until(cursor *c, const char *bytes)
{
    while (c->at < c->end && !sees_any(c, bytes))
        c->at++;
}

/* Between brackets, a line's end is white space too. */
static void skip_space(cursor *c, bool in_brackets)
{
    for (;;) {
        if (take(c, "#"))
            skip_until(c, "\r\n");
        else if (take(c, "\\"))
            take_line_end(c);
        else if (sees_any(c, in_brackets ? " \t\r\n" : " \t"))
            c->at++;
        else
            return;
    }
}

/* Leaves what is between the quotes in `body`. */
static bool take_quoted(cursor *c, cursor *body)
{
    static const char *const QUOTES[] = {"\"\"\"", "'''", "\"", "'", NULL};
    const char *const *quote = QUOTES;
    while (*quote && !take(c, *quote))
        quote++;
    for (body->at = c->at; *quote && c->at < c->end; c->at++) {
        body->end = c->at;
        if (take(c, *quote))
            return true;
        c->at += *c->at == '\\' && cursor_length(*c) > 1;
    }
    return false;
}

static bool take_code_point(cursor *c, int n_digits, buf *out)
{
    char digits[9] = {0};
    for (int i = 0; i < n_digits; i++)
        if (c->at == c->end || !isxdigit((unsigned char)(digits[i] = *c->at++)))
            return false;
    int32_t code = (int32_t)strtoul(digits, NULL, 16);
    if (!utf8proc_codepoint_valid(code))
        return false;
    uint8_t bytes[4];
    buf_append(out, bytes, (size_t)utf8proc_encode_char(code, bytes));
    return true;
}

/* What follows a backslash. Python keeps the backslash before a character that means nothing there. */
static bool take_escape(cursor *c, buf *out)
{
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    int n_digits = take(c, "x") ? 2 : take(c, "u") ? 4 : take(c, "U") ? 8 : 0;
    if (n_digits)
        return take_code_point(c, n_digits, out);
    if (sees_any(c, "N01234567"))
        return false;
    if (sees_any(c, LETTERS))
        buf_append_byte(out, MEANINGS[strchr(LETTERS, *c->at++) - LETTERS]);
    else if (!take_line_end(c))
        buf_append_byte(out, '\\');
    return true;
}

static bool take_literal(cursor *c, buf *out)
{
    cursor body;
    bool ok = take_quoted(c, &body);
    while (ok && body.at < body.end) {
        if (take(&body, "\\"))
            ok = take_escape(&body, out);
        else if (take_line_end(&body))
            buf_append_byte(out, '\n');
        else
            buf_append_byte(out, *body.at++);
    }
    return ok;
}

/* Literals that stand side by side, perhaps in parentheses, and the space around them. */
static json_t *take_string(cursor *c, bool in_brackets)
{
    skip_space(c, in_brackets);
    bool enclosed = take(c, "("), ok;
    buf text = {0};
    skip_space(c, enclosed);
    do {
        ok = take_literal(c, &text);
        skip_space(c, in_brackets || enclosed);
    } while (ok && sees_any(c, "\"'"));
    json_t *string = ok && (!enclosed || take(c, ")")) ? json_stringn(buf_text(&text), text.length) : NULL;
    skip_space(c, in_brackets);
    buf_free(&text);
    return string;
}

static bool take_member(cursor *c, json_t *dict)
{
    json_t *key = take_string(c, true);
    bool ok = key && take(c, ":") && !json_object_set_new(dict, json_string_value(key), take_string(c, true));
    json_decref(key);
    return ok && (take(c, ",") || sees_any(c, "}"));
}

static json_t *take_value(cursor *c)
{
    skip_space(c, false);
    if (!take(c, "{"))
        return take_string(c, false);
    json_t *dict = json_object();
    while (skip_space(c, true), !take(c, "}")) {
        if (!take_member(c, dict)) {
            json_decref(dict);
            return NULL;
        }
    }
    skip_space(c, false);
    return dict;
}

/* The rest of `NAME: TYPE = VALUE`, where the type is optional. */
static bool take_assignment(cursor *c, json_t **value)
{
    skip_space(c, false);
    if (take(c, ":"))
        skip_until(c, "=\r\n");
    json_decref(*value);
    *value = take(c, "=") ? take_value(c) : NULL;
    return *value && (c->at == c->end || take_line_end(c));
}

/* A string's own line ends do not count. */
static void skip_line(cursor *c)
{
    cursor unused;
    while (c->at < c->end && !take_line_end(c)) {
        if (take(c, "#"))
            skip_until(c, "\r\n");
        else if (sees_any(c, "\"'"))
            take_quoted(c, &unused);
        else
            c->at++;
    }
}

static int line_number(const char *start, const char *at)
{
    int line = 1;
    while (start < at)
        line += *start++ == '\n';
    return line;
}

bool python_constant_read(const buf *source, const char *name, json_t **out, error *err)
{
    cursor c = {buf_text(source), buf_text(source) + source->length};
    *out = NULL;
    while (c.at < c.end) {
        const char *line = c.at;
        if (!take(&c, name) || !sees_any(&c, " \t:=+[.")) {
            skip_line(&c);
        } else if (!take_assignment(&c, out)) {
            json_decref(*out);
            *out = NULL;
            return FAIL(err, "line %d: %s is not a plain string in UTF-8, or a dict of them",
                        line_number(buf_text(source), line), name);
        }
    }
    return true;
}
