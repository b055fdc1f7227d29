#include "router/template/evaluator.h"

#include "router/template/access.h"
#include "router/template/build.h"
#include "router/template/operators.h"

static value evaluate_collection(runtime *rt, const scope *s, const node *n)
{
    size_t start = items_begin(rt);
    for (const node *item = n->list; item; item = item->next) {
        value v = evaluate_expression(rt, s, item);
        if (n->variant == VALUE_DICT) {
            item = item->next;
            items_put(rt, start, v, evaluate_expression(rt, s, item));
        } else {
            items_add(rt, v);
        }
    }
    return items_end(rt, start, n->variant);
}

static bool is_keyword(const node *argument)
{
    return argument->kind == NODE_KEYWORD || (argument->kind == NODE_SPREAD && argument->variant);
}

static value evaluate_positional(runtime *rt, const scope *s, const node *list)
{
    size_t start = items_begin(rt);
    for (const node *n = list; n; n = n->next) {
        if (is_keyword(n))
            continue;
        if (n->kind != NODE_SPREAD) {
            items_add(rt, evaluate_expression(rt, s, n));
            continue;
        }
        value spread = value_list(rt, evaluate_expression(rt, s, n->left));
        for (size_t i = 0; i < spread.length; i++)
            items_add(rt, spread.items[i]);
    }
    return items_end(rt, start, VALUE_TUPLE);
}

static value evaluate_keywords(runtime *rt, const scope *s, const node *list)
{
    size_t start = items_begin(rt);
    for (const node *n = list; n; n = n->next) {
        if (!is_keyword(n))
            continue;
        value v = evaluate_expression(rt, s, n->left);
        if (n->kind == NODE_KEYWORD) {
            items_put(rt, start, n->constant, v);
            continue;
        }
        if (v.kind != VALUE_DICT)
            value_reject(rt, v, "spread as keywords");
        for (size_t i = 0; i < v.length; i++)
            items_put(rt, start, value_need_string(rt, v.items[2 * i]), v.items[2 * i + 1]);
    }
    return items_end(rt, start, VALUE_DICT);
}

static value evaluate_call(runtime *rt, const scope *s, const node *n, value left)
{
    arguments given = {.positional = evaluate_positional(rt, s, n->list)};
    given.keywords = evaluate_keywords(rt, s, n->list);
    rt->line = n->line;
    if (n->kind == NODE_BUILTIN && !n->builtin)
        runtime_fail(rt, "the %s '%.*s' is not supported", n->variant ? "test" : "filter",
                     TEXT_OF(n->constant));
    if (n->kind == NODE_BUILTIN)
        return builtin_call(rt, n->builtin, left, given);
    if (left.kind == VALUE_BUILTIN)
        return builtin_call(rt, left.builtin, left.cell ? *left.cell : ABSENT, given);
    if (left.kind == VALUE_MACRO)
        return execute_macro(rt, left.macro, given);
    if (left.kind == VALUE_LOOP)
        return loop_recurse(rt, left, given);
    value_reject(rt, left, "called");
}

static value evaluate_comparison(runtime *rt, const scope *s, const node *n, value left)
{
    for (const node *link = n->list; link; link = link->next) {
        value right = evaluate_expression(rt, s, link->right);
        if (!value_truth(operator_apply(rt, link->variant, left, right)))
            return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

static value evaluate_slice(runtime *rt, const scope *s, const node *n, value left)
{
    value bounds = evaluate_positional(rt, s, n->list);
    return access_slice(rt, left, bounds.items[0], bounds.items[1], bounds.items[2]);
}

/* The kinds that start by evaluating their left. */
static value evaluate_operation(runtime *rt, const scope *s, const node *n)
{
    value left = evaluate_expression(rt, s, n->left);
    rt->line = n->line;
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return access_attribute(rt, left, n->constant);
    case NODE_ITEM:
        return access_item(rt, left, evaluate_expression(rt, s, n->right));
    case NODE_SLICE:
        return evaluate_slice(rt, s, n, left);
    case NODE_SIGN:
        return operator_sign(rt, left, n->variant);
    case NODE_NOT:
        return value_bool(!value_truth(left));
    case NODE_AND:
        return value_truth(left) ? evaluate_expression(rt, s, n->right) : left;
    case NODE_OR:
        return value_truth(left) ? left : evaluate_expression(rt, s, n->right);
    case NODE_BINARY:
        return operator_apply(rt, n->variant, left, evaluate_expression(rt, s, n->right));
    case NODE_COMPARISON:
        return evaluate_comparison(rt, s, n, left);
    default:
        CHECK(n->kind == NODE_CALL || n->kind == NODE_BUILTIN);
        return evaluate_call(rt, s, n, left);
    }
}

static value evaluate_capture(runtime *rt, const scope *s, const node *n)
{
    size_t start = text_begin(rt), position = rt->position;
    execute_body(rt, scope_open(rt, s), n->body);
    runtime_release(rt, position);
    return text_end(rt, start);
}

static value evaluate_node(runtime *rt, const scope *s, const node *n)
{
    switch (n->kind) {
    case NODE_CONSTANT:
        return n->constant;
    case NODE_NAME:
        return scope_look_up(rt, s, n->symbol);
    case NODE_COLLECTION:
        return evaluate_collection(rt, s, n);
    case NODE_CONDITIONAL:
        return evaluate_expression(
            rt, s, value_truth(evaluate_expression(rt, s, n->condition)) ? n->left : n->right);
    case NODE_CAPTURE:
        return evaluate_capture(rt, s, n);
    case NODE_MACRO:
        return (value){.kind = VALUE_MACRO, .macro = RUNTIME_NEW(rt, macro, n, s)};
    default:
        return evaluate_operation(rt, s, n);
    }
}

value evaluate_expression(runtime *rt, const scope *s, const node *n)
{
    runtime_enter(rt);
    value v = evaluate_node(rt, s, n);
    runtime_leave(rt);
    return v;
}
