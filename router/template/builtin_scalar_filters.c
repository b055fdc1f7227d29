/* Filters that make or change one string or number. */
#include <errno.h>
#include <math.h>

#include "router/template/build.h"
#include "router/template/builtin.h"
#include "router/template/format.h"
#include "router/template/operators.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

static value self_as_string(const invocation *c)
{
    return print_to_string(c->rt, c->self);
}

static value mark_safe(const invocation *c)
{
    value string = self_as_string(c);
    string.markup = true;
    return string;
}

static value escape(const invocation *c)
{
    return print_to_markup(c->rt, c->self);
}

static value or_default(const invocation *c)
{
    bool is_missing = c->self.kind == VALUE_UNDEFINED || (value_truth(c->arg[1]) && !value_truth(c->self));
    return is_missing ? value_or(c->arg[0], value_literal("")) : c->self;
}

static value trim(const invocation *c)
{
    return unicode_strip(c->rt, self_as_string(c), c->arg[0], SIDE_BOTH);
}

static value change_case(const invocation *c)
{
    return unicode_change_case(c->rt, self_as_string(c), c->variant);
}

/* Unlike str.title, the filter starts words only after white space, hyphens and opening brackets. */
static value title(const invocation *c)
{
    value string = self_as_string(c);
    size_t start = text_begin(c->rt);
    for (size_t at = 0; at < string.length;) {
        size_t word = at, second = 0;
        for (bool ended = false; !ended && at < string.length; second = second ? second : at) {
            int32_t last = unicode_next(string, &at);
            ended = unicode_is_space(last) || (last > 0 && last < 0x80 && strchr("-({[<", last));
        }
        text_add(c->rt, unicode_change_case(c->rt, text_part(string, word, second), CASE_UPPER));
        text_add(c->rt, unicode_change_case(c->rt, text_part(string, second, at), CASE_LOWER));
    }
    return text_end(c->rt, start);
}

static value replace(const invocation *c)
{
    runtime *rt = c->rt;
    int64_t limit = value_is_given(c->arg[2]) ? value_need_int(rt, c->arg[2]) : -1;
    value replaced = unicode_replace(rt, self_as_string(c), print_to_string(rt, c->arg[0]),
                                     print_to_string(rt, c->arg[1]), limit);
    replaced.markup = false;
    return replaced;
}

/* An indent is given as a string or as a number of spaces. */
static value indentation(runtime *rt, value width)
{
    return width.kind == VALUE_STRING ? width : operator_apply(rt, OP_MULTIPLY, value_literal(" "), width);
}

static value indent(const invocation *c)
{
    runtime *rt = c->rt;
    value margin = indentation(rt, value_or(c->arg[0], value_int(4)));
    value lines = unicode_split_lines(
        rt, build_concatenation(rt, value_need_string(rt, c->self), value_literal("\n")), false);
    size_t start = text_begin(rt);
    for (size_t i = 0; i < lines.length; i++) {
        text_add_literal(rt, i > 0 ? "\n" : "");
        if (i == 0 ? value_truth(c->arg[1]) : lines.items[i].length || value_truth(c->arg[2]))
            text_add(rt, margin);
        text_add(rt, lines.items[i]);
    }
    value indented = text_end(rt, start);
    indented.markup = c->self.markup;
    return indented;
}

static value format(const invocation *c)
{
    if (c->rest.positional.length && c->rest.keywords.length)
        runtime_fail(c->rt, "'format' takes positional or keyword arguments, not both");
    return format_percent(c->rt, self_as_string(c),
                          c->rest.keywords.length ? c->rest.keywords : c->rest.positional);
}

static value to_json(const invocation *c)
{
    runtime *rt = c->rt;
    bool is_indented = value_is_given(c->arg[1]);
    json_style style = {
        .ascii_only = value_truth(c->arg[0]),
        .sort_keys = value_truth(c->arg[3]),
        .indent = is_indented ? indentation(rt, c->arg[1]) : ABSENT,
        .item_separator = value_literal(is_indented ? "," : ", "),
        .key_separator = value_literal(": "),
    };
    if (value_is_given(c->arg[2])) {
        value separators = value_list(rt, c->arg[2]);
        if (separators.length != 2)
            runtime_fail(rt, "'tojson' takes two separators");
        style.item_separator = value_need_string(rt, separators.items[0]);
        style.key_separator = value_need_string(rt, separators.items[1]);
    }
    size_t start = text_begin(rt);
    print_json(rt, c->self, &style);
    return text_end(rt, start);
}

/* A number's text as the C library reads it, or "" if Python would not take its underscores. */
static const char *number_spelling(runtime *rt, value string)
{
    string = unicode_strip(rt, string, ABSENT, SIDE_BOTH);
    runtime_charge(rt, string.length);
    for (size_t i = 0; i < string.length; i++) {
        bool between_digits = i > 0 && i + 1 < string.length &&
                              unicode_is_digit((uint8_t)string.text[i - 1]) &&
                              unicode_is_digit((uint8_t)string.text[i + 1]);
        if (!string.text[i] || (string.text[i] == '_' && !between_digits))
            return "";
    }
    return text_terminated(rt, unicode_replace(rt, string, value_literal("_"), value_literal(""), -1));
}

/* ABSENT if Python's float() would refuse it. */
static value read_float(runtime *rt, value v)
{
    value_need_defined(rt, v);
    if (v.kind != VALUE_STRING)
        return value_is_number(v) ? value_float(value_need_number(rt, v)) : ABSENT;
    const char *text = number_spelling(rt, v);
    char *end;
    double real = strtod(text, &end);
    return end > text && !*end && !strpbrk(text, "xX(") ? value_float(real) : ABSENT;
}

static value to_float(const invocation *c)
{
    return value_or(read_float(c->rt, c->self), value_or(c->arg[0], value_float(0)));
}

static value truncate_to_int(runtime *rt, double real)
{
    if (!(fabs(real) < 0x1p63))
        runtime_fail(rt, "an integer does not fit in 64 bits");
    return value_int((int64_t)real);
}

static value to_int(const invocation *c)
{
    if (value_is_integral(c->self))
        return value_int(c->self.integer);
    value base = value_or(c->arg[1], value_int(10));
    if (c->self.kind == VALUE_STRING && base.kind == VALUE_INT && base.integer >= 2 && base.integer <= 36) {
        const char *text = number_spelling(c->rt, c->self);
        char *end;
        errno = 0;
        int64_t integer = strtoll(text, &end, (int)base.integer);
        if (end > text && !*end && !errno)
            return value_int(integer);
    }
    value real = read_float(c->rt, c->self);
    if (real.kind == VALUE_ABSENT || isnan(real.real) || (isinf(real.real) && c->self.kind == VALUE_STRING))
        return value_or(c->arg[0], value_int(0));
    return truncate_to_int(c->rt, real.real);
}

static value absolute(const invocation *c)
{
    return operator_sign(c->rt, c->self, signbit(value_need_number(c->rt, c->self)));
}

static value round_number(const invocation *c)
{
    runtime *rt = c->rt;
    double real = value_need_number(rt, c->self);
    int64_t digits = value_need_int(rt, value_or(c->arg[0], value_int(0)));
    value method = value_or(c->arg[1], value_literal("common"));
    if (digits < 0 || digits > 100)
        runtime_fail(rt, "'round' supports 0 to 100 digits");
    if (value_is_text(method, "ceil") || value_is_text(method, "floor")) {
        double scale = pow(10, (double)digits);
        return value_float((value_is_text(method, "ceil") ? ceil : floor)(real * scale) / scale + 0.0);
    }
    if (!value_is_text(method, "common"))
        runtime_fail(rt, "the method of 'round' is 'common', 'ceil' or 'floor'");
    if (value_is_integral(c->self))
        return value_int(c->self.integer);
    size_t start = text_begin(rt);
    text_add_format(rt, "%.*f", (int)digits, real);
    return read_float(rt, text_end(rt, start));
}

const builtin builtin_scalar_filters[] = {
    {"abs", .run = absolute},
    {"capitalize", change_case, .variant = CASE_CAPITALIZE},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"e", .run = escape},
    {"escape", .run = escape},
    {"float", to_float, .parameters = {"default"}},
    {"format", format, .variadic = true},
    {"indent", indent, .parameters = {"width", "first", "blank"}},
    {"int", to_int, .parameters = {"default", "base"}},
    {"lower", change_case, .variant = CASE_LOWER},
    {"replace", replace, {"old", "new", "count"}, .n_required = 2},
    {"round", round_number, .parameters = {"precision", "method"}},
    {"safe", .run = mark_safe},
    {"string", .run = self_as_string},
    {"title", .run = title},
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim, .parameters = {"chars"}},
    {"upper", change_case, .variant = CASE_UPPER},
    {0},
};
