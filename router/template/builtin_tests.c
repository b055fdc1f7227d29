/* What may follow `is`. */
#include "router/template/builtin.h"
#include "router/template/operators.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

#define KIND(name) (1 << VALUE_##name)

/* To Python, an undefined value has a length, has subscripts and can be called. */
enum {
    SEQUENCE_KINDS = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    CALLABLE_KINDS = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN),
};

static value has_kind(const invocation *c)
{
    return value_bool(c->variant & (1 << c->self.kind));
}

static value is_iterable(const invocation *c)
{
    return value_bool(value_is_iterable(c->self) || c->self.kind == VALUE_LOOP);
}

static value is_boolean(const invocation *c)
{
    return value_bool(c->self.kind == VALUE_BOOL && c->self.integer == c->variant);
}

static value is_escaped(const invocation *c)
{
    return value_bool(c->self.kind == VALUE_STRING && c->self.markup);
}

static value leaves_remainder(const invocation *c)
{
    value remainder = operator_apply(c->rt, OP_MODULO, c->self, value_or(c->arg[0], value_int(2)));
    return value_bool(value_equal(c->rt, remainder, value_int(c->variant)));
}

static value compares(const invocation *c)
{
    return operator_apply(c->rt, c->variant, c->self, c->arg[0]);
}

static value is_same(const invocation *c)
{
    value a = c->self, b = c->arg[0];
    bool by_address = a.kind > VALUE_STRING;
    return value_bool(a.kind == b.kind && a.kind != VALUE_UNDEFINED && (!by_address || a.items == b.items) &&
                      value_equal(c->rt, a, b));
}

static value has_case(const invocation *c)
{
    return value_bool(unicode_has_only_case(c->rt, print_to_string(c->rt, c->self), c->variant));
}

static value names_filter(const invocation *c)
{
    return value_bool(builtin_find_filter(c->self));
}

static value names_test(const invocation *c)
{
    return value_bool(builtin_find(builtin_tests, c->self));
}

#define COMPARISON(name, op)                                                                                 \
    {                                                                                                        \
        name, compares, {"other"}, 1, .variant = (op)                                                        \
    }

const builtin builtin_tests[] = {
    {"boolean", has_kind, .variant = KIND(BOOL)},
    {"callable", has_kind, .variant = CALLABLE_KINDS},
    {"defined", has_kind, .variant = ~KIND(UNDEFINED)},
    {"divisibleby", leaves_remainder, {"num"}, 1, .variant = 0},
    {"escaped", .run = is_escaped},
    {"even", leaves_remainder, .variant = 0},
    {"false", is_boolean, .variant = false},
    {"filter", .run = names_filter},
    {"float", has_kind, .variant = KIND(FLOAT)},
    {"integer", has_kind, .variant = KIND(INT)},
    {"iterable", .run = is_iterable},
    {"lower", has_case, .variant = false},
    {"mapping", has_kind, .variant = KIND(DICT)},
    {"none", has_kind, .variant = KIND(NONE)},
    {"number", has_kind, .variant = KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"odd", leaves_remainder, .variant = 1},
    {"sameas", is_same, {"other"}, .n_required = 1},
    {"sequence", has_kind, .variant = SEQUENCE_KINDS},
    {"string", has_kind, .variant = KIND(STRING)},
    {"test", .run = names_test},
    {"true", is_boolean, .variant = true},
    {"undefined", has_kind, .variant = KIND(UNDEFINED)},
    {"upper", has_case, .variant = true},
    COMPARISON("==", OP_EQUAL),
    COMPARISON("eq", OP_EQUAL),
    COMPARISON("equalto", OP_EQUAL),
    COMPARISON("!=", OP_NOT_EQUAL),
    COMPARISON("ne", OP_NOT_EQUAL),
    COMPARISON("<", OP_LESS),
    COMPARISON("lt", OP_LESS),
    COMPARISON("lessthan", OP_LESS),
    COMPARISON("<=", OP_LESS_EQUAL),
    COMPARISON("le", OP_LESS_EQUAL),
    COMPARISON(">", OP_GREATER),
    COMPARISON("gt", OP_GREATER),
    COMPARISON("greaterthan", OP_GREATER),
    COMPARISON(">=", OP_GREATER_EQUAL),
    COMPARISON("ge", OP_GREATER_EQUAL),
    COMPARISON("in", OP_IN),
    {0},
};
