/* Python's operators. */
#pragma once

#include "router/template/value.h"

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_JOIN, /* Jinja's `~`. */
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} operator_kind;

const char *operator_symbol(operator_kind op);
value operator_apply(runtime *rt, operator_kind op, value a, value b);

/* Unary minus or plus. */
value operator_sign(runtime *rt, value v, bool negate);
