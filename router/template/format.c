#include "router/template/format.h"

#include <inttypes.h>
#include <math.h>

#include "router/template/build.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

typedef struct {
    value fill;
    char align; /* One of "<>^", '=' to pad after the sign, or 0 for the type's default. */
    char sign, type;
    int64_t width, precision; /* Negative if not given. */
} field;

/* Takes the first byte of `*rest` if it is among `choices`. */
static char take(value *rest, const char *choices)
{
    if (!rest->length || !rest->text[0] || !strchr(choices, rest->text[0]))
        return 0;
    *rest = text_part(*rest, 1, rest->length);
    return rest->text[-1];
}

static int64_t take_number(runtime *rt, value *rest)
{
    int64_t number = -1;
    for (char digit; (digit = take(rest, "0123456789"));) {
        number = (number < 0 ? 0 : number * 10) + (digit - '0');
        text_check_length(rt, number);
    }
    return number;
}

static value take_until(value *rest, const char *stops)
{
    size_t at = 0;
    while (at < rest->length && !(rest->text[at] && strchr(stops, rest->text[at])))
        at++;
    value taken = text_part(*rest, 0, at);
    *rest = text_part(*rest, at, rest->length);
    return taken;
}

static void take_sizes(runtime *rt, value *rest, field *f)
{
    f->width = take_number(rt, rest);
    f->precision = -1;
    if (take(rest, ".") && (f->precision = take_number(rt, rest)) < 0)
        f->precision = 0;
}

__attribute__((noreturn)) static void reject_pattern(runtime *rt)
{
    runtime_fail(rt, "a format string is malformed or not supported");
}

static void add_padded(runtime *rt, const field *f, const char *sign, value body)
{
    int64_t gap = f->width - (int64_t)(strlen(sign) + unicode_length(rt, body));
    int64_t before = f->align == '<' ? 0 : f->align == '^' ? gap / 2 : gap;
    text_add_literal(rt, f->align == '=' ? sign : "");
    text_add_repeated(rt, f->fill, before);
    text_add_literal(rt, f->align == '=' ? "" : sign);
    text_add(rt, body);
    text_add_repeated(rt, f->fill, gap - before);
}

static void add_magnitude(runtime *rt, const field *f, value v)
{
    int precision = (int)f->precision;
    runtime_charge(rt, 20 + precision);
    if (!f->type) {
        print_repr(rt, value_float(fabs(v.real)));
    } else if (strchr("dxXo", f->type)) {
        int64_t integer = value_need_int(rt, v);
        const char format[] = {'%', '.', '*', 'j', f->type == 'd' ? 'u' : f->type, '\0'};
        text_add_format(rt, format, precision < 1 ? 1 : precision,
                        integer < 0 ? -(uintmax_t)integer : (uintmax_t)integer);
    } else {
        const char format[] = {'%', '.', '*', f->type, '\0'};
        text_add_format(rt, format, precision, fabs(value_need_number(rt, v)));
    }
}

static void add_number(runtime *rt, const field *f, value v)
{
    double real = value_need_number(rt, v);
    size_t start = text_begin(rt);
    add_magnitude(rt, f, v);
    const char *sign = signbit(real) && !isnan(real) ? "-" : f->sign == '+' ? "+" : f->sign == ' ' ? " " : "";
    add_padded(rt, f, sign, text_end(rt, start));
}

static void add_string(runtime *rt, const field *f, value string)
{
    size_t end = f->precision < 0 ? string.length : unicode_offset(rt, string, f->precision);
    add_padded(rt, f, "", text_part(string, 0, end));
}

static value convert(runtime *rt, value v, char conversion)
{
    size_t start = text_begin(rt);
    (conversion == 'r' ? print_repr : print_str)(rt, v);
    return text_end(rt, start);
}

static value need_keyword(runtime *rt, value keywords, value name)
{
    const value *found = keywords.kind == VALUE_DICT ? value_find(rt, keywords, name) : NULL;
    if (!found)
        runtime_fail(rt, "a format string lacks the argument '%.*s'", TEXT_OF(name));
    return *found;
}

static value need_positional(runtime *rt, value positional, size_t index)
{
    if (index >= positional.length)
        runtime_fail(rt, "a format string has too few arguments");
    return positional.items[index];
}

static void add_percent_field(runtime *rt, value *rest, value v)
{
    field f = {.fill = value_literal(" ")};
    bool zero = false;
    for (char flag; (flag = take(rest, "-0+ "));) {
        zero |= flag == '0';
        f.align = flag == '-' ? '<' : f.align;
        f.sign = flag == '+' || (flag == ' ' && !f.sign) ? flag : f.sign;
    }
    take_sizes(rt, rest, &f);
    if (!(f.type = take(rest, "srdixXoeEfFgG")))
        reject_pattern(rt);
    if (f.type == 's' || f.type == 'r') {
        add_string(rt, &f, convert(rt, v, f.type));
        return;
    }
    if (zero && !f.align) {
        f.align = '=';
        f.fill = value_literal("0");
    }
    f.type = f.type == 'i' ? 'd' : f.type;
    bool truncate = f.type == 'd' && v.kind == VALUE_FLOAT && fabs(v.real) < 0x1p63;
    add_number(rt, &f, truncate ? value_int((int64_t)v.real) : v);
}

value format_percent(runtime *rt, value pattern, value operand)
{
    value positional = operand.kind == VALUE_TUPLE ? operand : (value){.length = 1, .items = &operand};
    runtime_charge(rt, pattern.length);
    size_t start = text_begin(rt), n_used = 0;
    for (;;) {
        text_add(rt, take_until(&pattern, "%"));
        if (!take(&pattern, "%"))
            break;
        if (take(&pattern, "%")) {
            text_add_literal(rt, "%");
        } else if (take(&pattern, "(")) {
            value v = need_keyword(rt, operand, take_until(&pattern, ")"));
            take(&pattern, ")");
            add_percent_field(rt, &pattern, v);
        } else {
            add_percent_field(rt, &pattern, need_positional(rt, positional, n_used++));
        }
    }
    /* Python takes anything that has subscripts for a mapping, which may go unused. */
    bool is_mapping = operand.kind == VALUE_DICT || operand.kind == VALUE_LIST ||
                      operand.kind == VALUE_RANGE || operand.kind == VALUE_UNDEFINED;
    if (n_used < positional.length && !is_mapping)
        runtime_fail(rt, "a format string has too many arguments");
    return text_end(rt, start);
}

static field parse_specification(runtime *rt, value spec, bool is_number)
{
    field f = {.fill = value_literal(" ")};
    size_t first = unicode_offset(rt, spec, 1);
    value after_fill = text_part(spec, first, spec.length);
    bool has_fill = (f.align = take(&after_fill, "<>^=")) != 0;
    if (has_fill) {
        f.fill = text_part(spec, 0, first);
        spec = after_fill;
    } else {
        f.align = take(&spec, "<>^=");
    }
    f.sign = is_number ? take(&spec, "+- ") : 0;
    bool zero = !has_fill && take(&spec, "0");
    if (zero)
        f.fill = value_literal("0");
    if (!f.align)
        f.align = !is_number ? '<' : zero ? '=' : '>';
    take_sizes(rt, &spec, &f);
    f.type = take(&spec, is_number ? "dxXoeEfFgG" : "s");
    if (spec.length || (is_number && !f.type && f.precision >= 0))
        reject_pattern(rt);
    return f;
}

static void add_brace_field(runtime *rt, value *rest, value v)
{
    if (take(rest, "!"))
        v = convert(rt, v, take(rest, "rs"));
    value spec = take(rest, ":") ? take_until(rest, "{}") : value_literal("");
    if (!take(rest, "}"))
        reject_pattern(rt);
    if (!spec.length) {
        print_str(rt, v);
        return;
    }
    field f = parse_specification(rt, spec, value_is_number(v));
    if (!f.type && value_is_integral(v))
        f.type = 'd';
    if (value_is_number(v))
        add_number(rt, &f, v);
    else
        add_string(rt, &f, value_need_string(rt, v));
}

value format_braces(runtime *rt, value pattern, value positional, value keywords)
{
    runtime_charge(rt, pattern.length);
    size_t start = text_begin(rt), n_used = 0;
    for (;;) {
        text_add(rt, take_until(&pattern, "{}"));
        char brace = take(&pattern, "{}");
        if (!brace)
            return text_end(rt, start);
        if (take(&pattern, brace == '{' ? "{" : "}")) {
            text_add_code_point(rt, brace);
            continue;
        }
        if (brace == '}')
            reject_pattern(rt);
        int64_t index = take_number(rt, &pattern);
        value name = index < 0 ? take_until(&pattern, "!:}") : ABSENT;
        add_brace_field(rt, &pattern,
                        name.length ? need_keyword(rt, keywords, name)
                                    : need_positional(rt, positional, index < 0 ? n_used++ : (size_t)index));
    }
}
