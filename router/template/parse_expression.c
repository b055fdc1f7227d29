#include "router/template/parser.h"

#include "base/macros.h"
#include "router/template/build.h"
#include "router/template/builtin.h"
#include "router/template/operators.h"
#include "router/template/print.h"

static bool lexeme_is(const lexeme *l, const char *word)
{
    return (l->kind == LEXEME_NAME || l->kind == LEXEME_SYMBOL) && value_is_text(l->content, word);
}

static value advance(parser *p)
{
    const lexeme *taken = p->at;
    p->at = taken->next;
    p->rt->line = taken->line;
    return taken->content;
}

__attribute__((noreturn)) static void fail_expecting(parser *p, const char *quote, const char *wanted)
{
    bool at_end = p->at->kind == LEXEME_END;
    value found = print_to_string(p->rt, advance(p));
    if (at_end)
        runtime_fail(p->rt, "expected %s%s%s, but the template ends", quote, wanted, quote);
    runtime_fail(p->rt, "expected %s%s%s, but found '%.*s'", quote, wanted, quote, TEXT_OF(found));
}

bool parser_sees(const parser *p, const char *word)
{
    return lexeme_is(p->at, word);
}

bool parser_accept(parser *p, const char *word)
{
    bool seen = parser_sees(p, word);
    if (seen)
        advance(p);
    return seen;
}

void parser_expect(parser *p, const char *word)
{
    if (!parser_accept(p, word))
        fail_expecting(p, "'", word);
}

value parser_expect_name(parser *p)
{
    if (p->at->kind != LEXEME_NAME)
        fail_expecting(p, "", "a name");
    return advance(p);
}

node *parser_node(parser *p, node_kind kind)
{
    return RUNTIME_NEW(p->rt, node, .kind = kind, .line = p->rt->line);
}

node *parser_constant(parser *p, value constant)
{
    node *n = parser_node(p, NODE_CONSTANT);
    n->constant = constant;
    return n;
}

static node *wrap(parser *p, node_kind kind, int variant, node *left)
{
    node *n = parser_node(p, kind);
    n->variant = variant;
    n->left = left;
    return n;
}

static value named_constant(const parser *p)
{
    if (parser_sees(p, "true") || parser_sees(p, "True"))
        return value_bool(true);
    if (parser_sees(p, "false") || parser_sees(p, "False"))
        return value_bool(false);
    return parser_sees(p, "none") || parser_sees(p, "None") ? NONE : ABSENT;
}

node *parse_variable(parser *p)
{
    runtime *rt = p->rt;
    if (named_constant(p).kind != VALUE_ABSENT)
        fail_expecting(p, "", "a variable");
    value name = parser_expect_name(p);
    size_t at = p->symbols_start;
    while (at < rt->items.count && !value_equal(rt, rt->items.items[at], name))
        at++;
    if (at == rt->items.count)
        items_add(rt, name);
    node *n = parser_node(p, NODE_NAME);
    n->constant = name;
    n->symbol = at - p->symbols_start;
    if (n->symbol < N_FIXED_SYMBOLS)
        p->mentioned |= 1 << n->symbol;
    return n;
}

node *parse_tuple(parser *p, node *(*parse_item)(parser *p))
{
    node *first = parse_item(p);
    if (!parser_sees(p, ","))
        return first;
    node *tuple = wrap(p, NODE_COLLECTION, VALUE_TUPLE, NULL), **tail = parser_append(&tuple->list, first);
    while (parser_accept(p, ",") && !parser_sees(p, ")") && !parser_sees(p, "}}") && !parser_sees(p, "%}"))
        tail = parser_append(tail, parse_item(p));
    return tuple;
}

/* Moves to the next item of a bracketed list, or past its end. */
static bool next_item(parser *p, bool is_first, const char *close)
{
    if (!is_first && !parser_accept(p, ",")) {
        parser_expect(p, close);
        return false;
    }
    return !parser_accept(p, close);
}

static node *parse_collection(parser *p, value_kind kind, const char *close)
{
    node *n = wrap(p, NODE_COLLECTION, kind, NULL), **tail = &n->list;
    while (next_item(p, !n->list, close)) {
        tail = parser_append(tail, parse_expression(p));
        if (kind == VALUE_DICT) {
            parser_expect(p, ":");
            tail = parser_append(tail, parse_expression(p));
        }
    }
    return n;
}

static node *parse_strings(parser *p)
{
    size_t start = text_begin(p->rt);
    while (p->at->kind == LEXEME_STRING)
        text_add(p->rt, advance(p));
    return parser_constant(p, text_end(p->rt, start));
}

static node *parse_primary(parser *p)
{
    value constant = named_constant(p);
    if (constant.kind != VALUE_ABSENT) {
        advance(p);
        return parser_constant(p, constant);
    }
    if (p->at->kind == LEXEME_NAME)
        return parse_variable(p);
    if (p->at->kind == LEXEME_STRING)
        return parse_strings(p);
    if (p->at->kind == LEXEME_NUMBER)
        return parser_constant(p, advance(p));
    if (parser_accept(p, "["))
        return parse_collection(p, VALUE_LIST, "]");
    if (parser_accept(p, "{"))
        return parse_collection(p, VALUE_DICT, "}");
    if (!parser_accept(p, "("))
        fail_expecting(p, "", "an expression");
    node *n =
        parser_sees(p, ")") ? wrap(p, NODE_COLLECTION, VALUE_TUPLE, NULL) : parse_tuple(p, parse_expression);
    parser_expect(p, ")");
    return n;
}

static node *parse_argument(parser *p, bool after_keyword)
{
    bool is_mapping = parser_accept(p, "**");
    if (is_mapping || parser_accept(p, "*"))
        return wrap(p, NODE_SPREAD, is_mapping, parse_expression(p));
    if (p->at->kind != LEXEME_NAME || !lexeme_is(p->at->next, "=")) {
        if (after_keyword)
            fail_expecting(p, "", "a keyword argument");
        return parse_expression(p);
    }
    value name = advance(p);
    advance(p);
    node *n = wrap(p, NODE_KEYWORD, 0, parse_expression(p));
    n->constant = name;
    return n;
}

/* After the opening bracket. */
static node *parse_arguments(parser *p, node *call_node)
{
    bool after_keyword = false;
    for (node **tail = &call_node->list; next_item(p, !call_node->list, ")");) {
        node *argument = parse_argument(p, after_keyword);
        after_keyword |= argument->kind == NODE_KEYWORD;
        tail = parser_append(tail, argument);
    }
    return call_node;
}

static node *parse_slice_bound(parser *p)
{
    return parser_sees(p, ":") || parser_sees(p, "]") ? parser_constant(p, NONE) : parse_expression(p);
}

static node *parse_subscript(parser *p, node *object)
{
    node *n = wrap(p, NODE_ITEM, 0, object);
    node *first = parser_sees(p, ":") ? parser_constant(p, NONE) : parse_tuple(p, parse_expression);
    if (parser_accept(p, ":")) {
        n->kind = NODE_SLICE;
        node **tail = parser_append(parser_append(&n->list, first), parse_slice_bound(p));
        *tail = parser_accept(p, ":") ? parse_slice_bound(p) : parser_constant(p, NONE);
    } else {
        n->right = first;
    }
    parser_expect(p, "]");
    return n;
}

static node *parse_attribute(parser *p, node *object)
{
    bool is_index = p->at->kind == LEXEME_NUMBER && p->at->content.kind == VALUE_INT;
    node *n = wrap(p, is_index ? NODE_ITEM : NODE_ATTRIBUTE, 0, object);
    if (is_index)
        n->right = parser_constant(p, advance(p));
    else
        n->constant = parser_expect_name(p);
    return n;
}

static node *parse_postfix(parser *p, node *n)
{
    for (;;) {
        if (parser_accept(p, "."))
            n = parse_attribute(p, n);
        else if (parser_accept(p, "["))
            n = parse_subscript(p, n);
        else if (parser_accept(p, "("))
            n = parse_arguments(p, wrap(p, NODE_CALL, 0, n));
        else
            return n;
    }
}

node *parse_filter(parser *p, node *operand)
{
    value name = parser_expect_name(p);
    node *n = wrap(p, NODE_BUILTIN, 0, operand);
    n->constant = name;
    n->builtin = builtin_find_filter(name);
    return parser_accept(p, "(") ? parse_arguments(p, n) : n;
}

static bool sees_test_argument(const parser *p)
{
    if (p->at->kind == LEXEME_NAME)
        return !parser_sees(p, "else") && !parser_sees(p, "or") && !parser_sees(p, "and");
    return p->at->kind == LEXEME_STRING || p->at->kind == LEXEME_NUMBER || parser_sees(p, "[") ||
           parser_sees(p, "{");
}

static node *parse_test(parser *p, node *operand)
{
    bool negated = parser_accept(p, "not");
    node *n = wrap(p, NODE_BUILTIN, 1, operand);
    n->constant = parser_expect_name(p);
    n->builtin = builtin_find(builtin_tests, n->constant);
    if (parser_accept(p, "("))
        parse_arguments(p, n);
    else if (sees_test_argument(p))
        n->list = parse_postfix(p, parse_primary(p));
    return negated ? wrap(p, NODE_NOT, 0, n) : n;
}

static node *parse_signed(parser *p)
{
    runtime_enter(p->rt);
    bool negate = parser_accept(p, "-");
    node *n =
        negate || parser_accept(p, "+") ? wrap(p, NODE_SIGN, negate, parse_signed(p)) : parse_primary(p);
    n = parse_postfix(p, n);
    runtime_leave(p->rt);
    return n;
}

static node *parse_filtered(parser *p)
{
    for (node *n = parse_signed(p);;) {
        if (parser_accept(p, "|"))
            n = parse_filter(p, n);
        else if (parser_accept(p, "is"))
            n = parse_test(p, n);
        else if (parser_accept(p, "("))
            n = parse_arguments(p, wrap(p, NODE_CALL, 0, n));
        else
            return n;
    }
}

/* Takes an operator in [first, last], or returns -1. */
static int accept_operator(parser *p, operator_kind first, operator_kind last)
{
    for (operator_kind op = first; op <= last; op++)
        if (parser_accept(p, operator_symbol(op)))
            return op;
    return -1;
}

/* From the loosest binding to the tightest. In Jinja all group to the left, `**` included. */
static node *parse_binary(parser *p, size_t level)
{
    static const operator_kind levels[][2] = {
        {OP_ADD, OP_SUBTRACT}, {OP_JOIN, OP_JOIN}, {OP_MULTIPLY, OP_MODULO}, {OP_POWER, OP_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filtered(p);
    runtime_enter(p->rt);
    node *n = parse_binary(p, level + 1);
    for (int op; (op = accept_operator(p, levels[level][0], levels[level][1])) >= 0;) {
        n = wrap(p, NODE_BINARY, op, n);
        n->right = parse_binary(p, level + 1);
    }
    runtime_leave(p->rt);
    return n;
}

static int accept_comparison(parser *p)
{
    if (!parser_sees(p, "not") || !lexeme_is(p->at->next, "in"))
        return accept_operator(p, OP_EQUAL, OP_IN);
    advance(p);
    advance(p);
    return OP_NOT_IN;
}

static node *parse_comparison(parser *p)
{
    node *first = parse_binary(p, 0), *links = NULL, **tail = &links;
    for (int op; (op = accept_comparison(p)) >= 0;) {
        node *link = wrap(p, NODE_BINARY, op, NULL);
        link->right = parse_binary(p, 0);
        tail = parser_append(tail, link);
    }
    if (!links)
        return first;
    node *n = wrap(p, NODE_COMPARISON, 0, first);
    n->list = links;
    return n;
}

static node *parse_negation(parser *p)
{
    runtime_enter(p->rt);
    node *n = parser_accept(p, "not") ? wrap(p, NODE_NOT, 0, parse_negation(p)) : parse_comparison(p);
    runtime_leave(p->rt);
    return n;
}

static node *parse_chain(parser *p, const char *word, node_kind kind, node *(*parse_operand)(parser *p))
{
    node *n = parse_operand(p);
    while (parser_accept(p, word)) {
        n = wrap(p, kind, 0, n);
        n->right = parse_operand(p);
    }
    return n;
}

static node *parse_conjunction(parser *p)
{
    return parse_chain(p, "and", NODE_AND, parse_negation);
}

node *parse_disjunction(parser *p)
{
    return parse_chain(p, "or", NODE_OR, parse_conjunction);
}

node *parse_expression(parser *p)
{
    runtime_enter(p->rt);
    node *n = parse_disjunction(p);
    while (parser_accept(p, "if")) {
        n = wrap(p, NODE_CONDITIONAL, 0, n);
        n->condition = parse_disjunction(p);
        n->right =
            parser_accept(p, "else") ? parse_expression(p) : parser_constant(p, value_undefined(ABSENT));
    }
    runtime_leave(p->rt);
    return n;
}
