#include "router/parse/json_text.h"

#include <jansson.h>
#include <string.h>

#include "base/macros.h"
#include "router/text/json_out.h"

enum { MAX_SAFE_DIGITS = 18 };

/* True if the byte is a part of a string, quotes included. */
static bool follow_string(json_scanner *s, char byte)
{
    bool inside = s->in_string;
    if (byte == '"' && !s->escaped)
        s->in_string = !inside;
    s->escaped = inside && byte == '\\' && !s->escaped;
    return inside || s->in_string;
}

verdict json_scan(json_scanner *s, cursor *c, buf *out)
{
    while (c->at < c->end) {
        char byte = *c->at;
        bool quoted = follow_string(s, byte);
        if (!quoted && (byte == '<' || byte == '`'))
            return MATCH_NO;
        c->at++;
        if (quoted && (unsigned char)byte < ' ')
            json_out_characters(out, &byte, 1);
        else if (quoted || s->depth || !is_blank(byte))
            buf_append_byte(out, byte);
        if (!quoted && byte == '{')
            s->depth++;
        else if (!quoted && byte == '}' && s->depth && !--s->depth)
            return MATCH_YES;
    }
    return MATCH_UNDECIDED;
}

/* The caller owns the value, and `spelling` gets its text. */
static json_t *take_value(cursor *c, cursor *spelling)
{
    json_error_t where;
    json_t *value = json_loadb(
        c->at, cursor_length(*c),
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &where);
    if (value) {
        *spelling = cursor_trim((cursor){c->at, c->at + where.position});
        c->at += where.position;
    }
    return value;
}

static bool read_member(cursor *c, buf *name, buf *arguments)
{
    cursor spelling;
    json_t *key = take_value(c, &spelling);
    json_t *value = json_is_string(key) && cursor_take(c, ":") == MATCH_YES ? take_value(c, &spelling) : NULL;
    const char *word = value ? json_string_value(key) : "";
    buf *target = !strcmp(word, "name")                                       ? name
                  : !strcmp(word, "arguments") || !strcmp(word, "parameters") ? arguments
                                                                              : NULL;
    if (target && !target->length && json_is_string(value))
        buf_append(target, json_string_value(value), json_string_length(value));
    else if (target && target == arguments && !target->length && json_is_object(value))
        buf_append(target, spelling.at, cursor_length(spelling));
    bool ok = value != NULL;
    json_decref(key);
    json_decref(value);
    return ok;
}

bool json_read_envelope(const buf *object, buf *name, buf *arguments)
{
    cursor c = {buf_text(object), buf_text(object) + object->length};
    bool ok = cursor_take(&c, "{") == MATCH_YES && read_member(&c, name, arguments);
    while (ok && cursor_take(&c, ",") == MATCH_YES)
        ok = read_member(&c, name, arguments);
    if (!arguments->length)
        buf_append_text(arguments, "{}");
    return ok && name->length;
}

static void take_python_string(cursor *c, buf *out)
{
    char quote = *c->at++;
    buf_append_byte(out, '"');
    while (c->at < c->end && *c->at != quote) {
        if (cursor_take_exact(c, "\\'") == MATCH_YES) {
            buf_append_byte(out, '\'');
        } else if (cursor_take_exact(c, "\\x") == MATCH_YES) {
            buf_append_text(out, "\\u00");
        } else if (*c->at == '\\' && cursor_length(*c) > 1) {
            buf_append(out, c->at, 2);
            c->at += 2;
        } else if (*c->at == '"' || (unsigned char)*c->at < ' ') {
            json_out_characters(out, c->at++, 1);
        } else {
            buf_append_byte(out, *c->at++);
        }
    }
    if (cursor_take_exact(c, (char[]){quote, '\0'}) == MATCH_YES)
        buf_append_byte(out, '"');
}

void json_from_python(cursor text, buf *out)
{
    static const char *const SPELLINGS[][2] = {
        {"True", "true"}, {"False", "false"}, {"None", "null"}, {"(", "["}, {")", "]"}};
    while (text.at < text.end) {
        size_t i = 0;
        while (i < COUNT_OF(SPELLINGS) && cursor_take_exact(&text, SPELLINGS[i][0]) != MATCH_YES)
            i++;
        if (i < COUNT_OF(SPELLINGS)) {
            buf_append_text(out, SPELLINGS[i][1]);
        } else if (*text.at == '\'' || *text.at == '"') {
            take_python_string(&text, out);
        } else {
            bool trails = *text.at == ',' && (cursor_sees_either(text, ",]", ",}") == MATCH_YES ||
                                              cursor_sees(text, ",)") == MATCH_YES);
            buf_append(out, text.at++, !trails);
        }
    }
}

void json_quote_long_integers(cursor text, buf *out)
{
    json_scanner s = {0};
    while (text.at < text.end) {
        size_t length = 0;
        bool whole = true;
        for (; !s.in_string && text.at + length < text.end && text.at[length] &&
               strchr("0123456789+-.eE", text.at[length]);
             length++)
            whole &= !strchr(".eE", text.at[length]);
        if (!length)
            follow_string(&s, text.at[length++]);
        if (whole && length > MAX_SAFE_DIGITS)
            json_out_string(out, text.at, length);
        else
            buf_append(out, text.at, length);
        text.at += length;
    }
}
