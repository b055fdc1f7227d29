#include "router/template/operators.h"

#include <math.h>

#include "router/template/build.h"
#include "router/template/format.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

const char *operator_symbol(operator_kind op)
{
    static const char *const symbols[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                          "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return symbols[op];
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent > 0; exponent >>= 1) {
        if ((exponent & 1) && __builtin_mul_overflow(*result, base, result))
            return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base))
            return true;
    }
    return false;
}

static bool arithmetic_overflows(operator_kind op, int64_t a, int64_t b, int64_t *result)
{
    switch (op) {
    case OP_ADD:
        return __builtin_add_overflow(a, b, result);
    case OP_SUBTRACT:
        return __builtin_sub_overflow(a, b, result);
    case OP_MULTIPLY:
        return __builtin_mul_overflow(a, b, result);
    case OP_POWER:
        return power_overflows(a, b, result);
    default:
        if (b == -1) /* C's division traps on the least integer. */
            return __builtin_mul_overflow(a, op == OP_MODULO ? 0 : -1, result);
        bool round_down = a % b != 0 && (a < 0) != (b < 0);
        *result = op == OP_MODULO ? a % b + (round_down ? b : 0) : a / b - round_down;
        return false;
    }
}

static double float_arithmetic(runtime *rt, operator_kind op, double a, double b)
{
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            runtime_fail(rt, "the result of '**' is out of range");
        return pow(a, b);
    default: {
        double rest = fmod(a, b);
        bool round_down = rest != 0 && (rest < 0) != (b < 0);
        if (op == OP_MODULO)
            return rest == 0 ? copysign(0, b) : rest + (round_down ? b : 0);
        double quotient = (a - rest) / b - round_down, whole = floor(quotient);
        return quotient == 0 ? copysign(0, a / b) : whole + (quotient - whole > 0.5);
    }
    }
}

static value arithmetic(runtime *rt, operator_kind op, value a, value b)
{
    if ((op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO) && !value_truth(b))
        runtime_fail(rt, "division by zero");
    if (a.kind == VALUE_FLOAT || b.kind == VALUE_FLOAT || op == OP_DIVIDE ||
        (op == OP_POWER && b.integer < 0))
        return value_float(float_arithmetic(rt, op, value_need_number(rt, a), value_need_number(rt, b)));
    int64_t result;
    if (arithmetic_overflows(op, a.integer, b.integer, &result))
        runtime_fail(rt, "an integer does not fit in 64 bits");
    return value_int(result);
}

value operator_sign(runtime *rt, value v, bool negate)
{
    value_need_number(rt, v);
    return arithmetic(rt, OP_MULTIPLY, v, value_int(negate ? -1 : 1));
}

static bool is_repeatable(value v)
{
    return v.kind == VALUE_STRING || value_is_list_or_tuple(v);
}

static value repeat(runtime *rt, value v, int64_t times)
{
    if (v.kind == VALUE_STRING) {
        size_t start = text_begin(rt);
        text_add_repeated(rt, v, times);
        value repeated = text_end(rt, start);
        repeated.markup = v.markup;
        return repeated;
    }
    size_t start = items_begin(rt);
    for (int64_t n = 0; v.length && n < times; n++)
        for (size_t i = 0; i < v.length; i++)
            items_add(rt, v.items[i]);
    return items_end(rt, start, v.kind);
}

static value concatenate(runtime *rt, value a, value b, bool markup)
{
    value sum = markup ? build_concatenation(rt, print_to_markup(rt, a), print_to_markup(rt, b))
                       : build_concatenation(rt, a, b);
    sum.markup = markup;
    return sum;
}

static bool contains(runtime *rt, value container, value item)
{
    if (container.kind == VALUE_STRING)
        return unicode_find(rt, container, value_need_string(rt, item), 0) >= 0;
    if (container.kind == VALUE_DICT || container.kind == VALUE_DICT_KEYS)
        value_need_hashable(rt, item);
    if (container.kind == VALUE_DICT)
        return value_find(rt, container, item) != NULL;
    value list = value_list(rt, container);
    for (size_t i = 0; i < list.length; i++) {
        if (!value_equal(rt, list.items[i], item))
            continue;
        if (container.kind == VALUE_GENERATOR)
            *container.cell =
                (value){.kind = VALUE_LIST, .length = list.length - i - 1, .items = list.items + i + 1};
        return true;
    }
    return false;
}

static bool compare(runtime *rt, operator_kind op, value a, value b)
{
    if (op == OP_EQUAL || op == OP_NOT_EQUAL)
        return value_equal(rt, a, b) == (op == OP_EQUAL);
    if (op == OP_IN || op == OP_NOT_IN)
        return contains(rt, b, a) == (op == OP_IN);
    value_order order = value_compare(rt, a, b);
    if (order == ORDER_EQUAL)
        return op == OP_LESS_EQUAL || op == OP_GREATER_EQUAL;
    return order == (op == OP_LESS || op == OP_LESS_EQUAL ? ORDER_LESS : ORDER_GREATER);
}

value operator_apply(runtime *rt, operator_kind op, value a, value b)
{
    if (op >= OP_EQUAL)
        return value_bool(compare(rt, op, a, b));
    if (op == OP_JOIN)
        return concatenate(rt, print_to_string(rt, a), print_to_string(rt, b), false);
    if (value_is_number(a) && value_is_number(b))
        return arithmetic(rt, op, a, b);
    if (op == OP_ADD && a.kind == b.kind && is_repeatable(a))
        return concatenate(rt, a, b, a.markup || b.markup);
    if (op == OP_MULTIPLY && is_repeatable(a) && value_is_integral(b))
        return repeat(rt, a, b.integer);
    if (op == OP_MULTIPLY && is_repeatable(b) && value_is_integral(a))
        return repeat(rt, b, a.integer);
    if (op == OP_MODULO && a.kind == VALUE_STRING)
        return format_percent(rt, a, b);
    value_need_defined(rt, a);
    value_need_defined(rt, b);
    runtime_fail(rt, "cannot apply '%s' to %s and %s", operator_symbol(op), value_type_name(a),
                 value_type_name(b));
}
