#include "router/parse/argument.h"

#include "router/parse/json_text.h"
#include "router/parse/schema_types.h"
#include "router/text/json_out.h"

static void say(pieces *out, const char *text)
{
    pieces_add(out, PIECE_CALL_ARGUMENTS, text, strlen(text));
}

static void say_escaped(argument *a, const char *text, size_t length, pieces *out)
{
    buf_truncate(&a->scratch, 0);
    json_out_characters(&a->scratch, text, length);
    pieces_add(out, PIECE_CALL_ARGUMENTS, a->scratch.data, a->scratch.length);
}

static unsigned json_types_for(unsigned types, argument_mark mark)
{
    if (!(types & KIND_STRING))
        return KIND_ANY;
    if (mark == WRITTEN_AS_JSON)
        return types & KIND_NUMBER ? KIND_ANY : KIND_ANY & ~KIND_NUMBER;
    return mark == WRITTEN_AS_TEXT ? 0 : types & ~KIND_STRING;
}

static void open_string(argument *a, pieces *out)
{
    a->in_string = true;
    say(out, "\"");
    say_escaped(a, buf_text(&a->held), a->held.length, out);
}

void argument_begin(argument *a, bool first, cursor key, unsigned types, argument_mark mark, pieces *out)
{
    a->json_types = json_types_for(types, mark);
    a->in_string = false;
    buf_truncate(&a->held, 0);
    say(out, first ? "{\"" : ", \"");
    say_escaped(a, key.at, cursor_length(key), out);
    say(out, "\": ");
    if (!a->json_types)
        open_string(a, out);
}

static unsigned types_starting_with(char byte)
{
    static const unsigned char TYPES[128] = {
        ['"'] = KIND_STRING,  ['-'] = KIND_NUMBER,  ['['] = KIND_ARRAY,   ['{'] = KIND_OBJECT,
        ['t'] = KIND_BOOLEAN, ['T'] = KIND_BOOLEAN, ['f'] = KIND_BOOLEAN, ['F'] = KIND_BOOLEAN,
        ['('] = KIND_ARRAY,   ['n'] = KIND_NULL,    ['N'] = KIND_NULL};
    if (is_blank(byte))
        return KIND_ANY;
    if (byte >= '0' && byte <= '9')
        return KIND_NUMBER;
    return (unsigned char)byte < sizeof TYPES ? TYPES[(unsigned char)byte] : 0;
}

void argument_add(argument *a, cursor text, pieces *out)
{
    if (a->in_string) {
        say_escaped(a, text.at, cursor_length(text), out);
        return;
    }
    buf_append(&a->held, text.at, cursor_length(text));
    if (a->held.length && !(a->json_types & types_starting_with(a->held.data[0])))
        open_string(a, out);
}

/* Templates print past values as Python does, so models write them that way. JSON passes through unchanged.
 */
static bool say_as_json(argument *a, pieces *out)
{
    const char *text = buf_text(&a->held);
    buf *json = &a->scratch;
    buf_truncate(json, 0);
    json_from_python(cursor_trim((cursor){text, text + a->held.length}), json);
    json_t *parsed = json_loadb(buf_text(json), json->length,
                                JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    bool fits = parsed && (value_kind_of(parsed) & a->json_types) && !memchr(text, 0, a->held.length);
    json_decref(parsed);
    if (fits)
        pieces_add(out, PIECE_CALL_ARGUMENTS, json->data, json->length);
    return fits;
}

void argument_end(argument *a, pieces *out)
{
    if (!a->in_string && !say_as_json(a, out))
        open_string(a, out);
    if (a->in_string)
        say(out, "\"");
}

void argument_free(argument *a)
{
    buf_free(&a->held);
    buf_free(&a->scratch);
}
