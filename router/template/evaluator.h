/* Runs a syntax tree: expressions in evaluate.c, statements in execute.c, `for` in loop.c. */
#pragma once

#include "router/template/builtin.h"
#include "router/template/syntax.h"

/* The variables of one loop turn, macro call or block. Assignments never reach an outer scope. */
typedef struct scope {
    const struct scope *outer;
    struct binding *bindings;
    const value *globals; /* By symbol. */
} scope;

typedef struct macro {
    const node *definition;
    const scope *home;
} macro;

typedef enum { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE } flow;

scope *scope_open(runtime *rt, const scope *outer);
void scope_bind(runtime *rt, scope *s, uint32_t symbol, value v);
value scope_look_up(runtime *rt, const scope *s, uint32_t symbol);

value evaluate_expression(runtime *rt, const scope *s, const node *n);

/* Statements add their output to the string under construction. */
flow execute_body(runtime *rt, scope *s, const node *body);
void execute_assignment(runtime *rt, scope *s, const node *target, value v);
value execute_macro(runtime *rt, const macro *m, arguments given);

flow loop_execute(runtime *rt, const scope *s, const node *n);

/* `loop.name`, or ABSENT. */
value loop_attribute(runtime *rt, value loop_value, value name);

/* `loop(items)` in a recursive loop. */
value loop_recurse(runtime *rt, value loop_value, arguments given);
