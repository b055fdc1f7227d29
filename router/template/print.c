#include "router/template/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/guard.h"
#include "base/macros.h"
#include "router/template/build.h"
#include "router/template/unicode.h"

enum { MAX_FLOAT_DIGITS = 17, STEPS_PER_FLOAT = 200 };

/* The fewest digits that read back as `real`, in the form d.ddde+XX. */
static void shortest_digits(double real, char *text, size_t size)
{
    for (int digits = 1; digits <= MAX_FLOAT_DIGITS; digits++) {
        snprintf(text, size, "%.*e", digits - 1, real);
        double nearest = strtod(text, NULL);
        if (nearest == real)
            return;
        /* Doubles are twice as far apart above a power of two as below it, so the next decimal up may read
         * back although the nearest does not. */
        char *last = strchr(text, 'e') - 1;
        if (nearest < real && *last < '9') {
            ++*last;
            if (strtod(text, NULL) == real)
                return;
        }
    }
}

static void print_float(runtime *rt, double real)
{
    if (!isfinite(real)) {
        text_add_literal(rt, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    runtime_charge(rt, STEPS_PER_FLOAT);
    char text[32];
    shortest_digits(fabs(real), text, sizeof text);
    const char *mark = strchr(text, 'e');
    int exponent = (int)strtol(mark + 1, NULL, 10), n_digits = text[1] == '.' ? (int)(mark - text) - 1 : 1;
    text_add_literal(rt, signbit(real) ? "-" : "");
    if (exponent < -4 || exponent >= 16) {
        text_add_literal(rt, text);
        return;
    }
    for (int i = exponent < 0 ? exponent : 0; i < n_digits || i <= exponent + 1; i++) {
        text_add_code_point(rt, i < 0 || i >= n_digits ? '0' : text[i + (i > 0)]);
        if (i == exponent)
            text_add_literal(rt, ".");
    }
}

static void print_python_escape(runtime *rt, int32_t c)
{
    if (c == '\n' || c == '\r' || c == '\t')
        text_add_literal(rt, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
    else if (unicode_is_printable(c))
        text_add_format(rt, "\\%c", c);
    else
        text_add_format(rt, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)c);
}

static void print_json_escape(runtime *rt, int32_t c)
{
    static const char plain[] = "\"\\\n\r\t\b\f", escaped[] = "\"\\nrtbf";
    const char *brief = c > 0 && c < 0x80 ? strchr(plain, c) : NULL;
    if (brief)
        text_add_format(rt, "\\%c", escaped[brief - plain]);
    else if (c < 0x10000)
        text_add_format(rt, "\\u%04x", (unsigned)c);
    else
        text_add_format(rt, "\\u%04x\\u%04x", 0xd7c0 + ((unsigned)c >> 10), 0xdc00 + ((unsigned)c & 0x3ff));
}

/* For Python if `style` is NULL, else for JSON. */
static void print_quoted(runtime *rt, value string, char quote, const json_style *style)
{
    runtime_charge(rt, string.length / 2);
    text_add_code_point(rt, quote);
    size_t copied = 0;
    for (size_t at = 0; at < string.length;) {
        size_t from = at;
        int32_t c = unicode_next(string, &at);
        bool shown = style ? c >= ' ' && (c < 0x7f || !style->ascii_only) : unicode_is_printable(c);
        /* A guard is there for the tokenizer, which would not know it escaped. */
        if ((shown || c == GUARD_CODE_POINT) && c != quote && c != '\\')
            continue;
        runtime_charge(rt, 4);
        text_add(rt, text_part(string, copied, from));
        (style ? print_json_escape : print_python_escape)(rt, c);
        copied = at;
    }
    text_add(rt, text_part(string, copied, string.length));
    text_add_code_point(rt, quote);
}

static void print_string_repr(runtime *rt, value string)
{
    bool use_double = memchr(string.text, '\'', string.length) && !memchr(string.text, '"', string.length);
    text_add_literal(rt, string.markup ? "Markup(" : "");
    print_quoted(rt, string, use_double ? '"' : '\'', NULL);
    text_add_literal(rt, string.markup ? ")" : "");
}

static void print_items(runtime *rt, const char *open, value v, const char *close)
{
    runtime_enter(rt);
    text_add_literal(rt, open);
    size_t stride = v.kind == VALUE_DICT ? 2 : 1;
    for (size_t i = 0; i < v.length * stride; i++) {
        text_add_literal(rt, i == 0 ? "" : i % stride ? ": " : ", ");
        print_repr(rt, v.items[i]);
    }
    text_add_literal(rt, close);
    runtime_leave(rt);
}

void print_repr(runtime *rt, value v)
{
    switch (v.kind) {
    case VALUE_NONE:
    case VALUE_UNDEFINED:
        text_add_literal(rt, value_type_name(v));
        break;
    case VALUE_BOOL:
        text_add_literal(rt, v.integer ? "True" : "False");
        break;
    case VALUE_INT:
        text_add_format(rt, "%" PRId64, v.integer);
        break;
    case VALUE_FLOAT:
        print_float(rt, v.real);
        break;
    case VALUE_STRING:
        print_string_repr(rt, v);
        break;
    case VALUE_LIST:
        print_items(rt, "[", v, "]");
        break;
    case VALUE_TUPLE:
        print_items(rt, "(", v, v.length == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
        print_items(rt, "{", v, "}");
        break;
    case VALUE_DICT_KEYS:
    case VALUE_DICT_VALUES:
    case VALUE_DICT_ITEMS:
        text_add_literal(rt, value_type_name(v));
        print_items(rt, "([", v, "])");
        break;
    case VALUE_NAMESPACE:
        print_items(rt, "<Namespace {", *v.cell, "}>");
        break;
    default: /* For most of these Python prints an address, which no prompt can depend on. */
        text_add_format(rt, "<%s>", value_type_name(v));
    }
}

void print_str(runtime *rt, value v)
{
    if (v.kind == VALUE_STRING)
        text_add(rt, v);
    else if (v.kind != VALUE_UNDEFINED)
        print_repr(rt, v);
}

value print_to_string(runtime *rt, value v)
{
    if (v.kind == VALUE_STRING)
        return v;
    size_t start = text_begin(rt);
    print_str(rt, v);
    return text_end(rt, start);
}

value print_to_markup(runtime *rt, value v)
{
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    value string = print_to_string(rt, v);
    for (size_t i = 0; !v.markup && i < COUNT_OF(entities); i++)
        string =
            unicode_replace(rt, string, value_literal(entities[i][0]), value_literal(entities[i][1]), -1);
    string.markup = true;
    return string;
}

static void print_json_scalar(runtime *rt, value v, const json_style *style)
{
    if (v.kind == VALUE_STRING)
        print_quoted(rt, v, '"', style);
    else if (v.kind == VALUE_NONE || v.kind == VALUE_BOOL)
        text_add_literal(rt, v.kind == VALUE_NONE ? "null" : v.integer ? "true" : "false");
    else if (v.kind == VALUE_FLOAT && !isfinite(v.real))
        text_add_literal(rt, isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    else if (value_is_number(v))
        print_repr(rt, v);
    else
        value_reject(rt, v, "written as JSON");
}

static void print_json_key(runtime *rt, value key, const json_style *style)
{
    const char *quote = key.kind == VALUE_STRING ? "" : "\"";
    text_add_literal(rt, quote);
    print_json_scalar(rt, key, style);
    text_add_literal(rt, quote);
    text_add(rt, style->key_separator);
}

static void break_json_line(runtime *rt, const json_style *style, int level)
{
    if (style->indent.kind == VALUE_ABSENT)
        return;
    text_add_literal(rt, "\n");
    text_add_repeated(rt, style->indent, level);
}

static void print_json_at(runtime *rt, value v, const json_style *style, int level)
{
    bool is_dict = v.kind == VALUE_DICT;
    if (!is_dict && !value_is_list_or_tuple(v)) {
        print_json_scalar(rt, v, style);
        return;
    }
    value members = is_dict ? value_pairs(rt, v) : v;
    if (is_dict && style->sort_keys)
        members = value_sort(rt, members, value_list(rt, v), false);
    runtime_enter(rt);
    text_add_literal(rt, is_dict ? "{" : "[");
    for (size_t i = 0; i < members.length; i++) {
        if (i > 0)
            text_add(rt, style->item_separator);
        break_json_line(rt, style, level + 1);
        if (is_dict)
            print_json_key(rt, members.items[i].items[0], style);
        print_json_at(rt, is_dict ? members.items[i].items[1] : members.items[i], style, level + 1);
    }
    if (members.length)
        break_json_line(rt, style, level);
    text_add_literal(rt, is_dict ? "}" : "]");
    runtime_leave(rt);
}

void print_json(runtime *rt, value v, const json_style *style)
{
    print_json_at(rt, v, style, 0);
}
