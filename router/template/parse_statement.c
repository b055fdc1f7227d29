#include "router/template/parser.h"

#include "base/macros.h"
#include "router/template/build.h"

static node *parse_statement(parser *p);

static bool sees_closing_tag(const parser *p)
{
    value name = p->at->content;
    return parser_sees(p, "else") || parser_sees(p, "elif") ||
           (p->at->kind == LEXEME_NAME && name.length > 3 && memcmp(name.text, "end", 3) == 0);
}

static node *output_of(parser *p, node *expression)
{
    node *n = parser_node(p, NODE_OUTPUT);
    n->left = expression;
    return n;
}

/* Stops at the template's end, or at the name in a tag that closes a block. */
static node *parse_statements(parser *p)
{
    node *first = NULL, **tail = &first;
    runtime_enter(p->rt);
    while (p->at->kind != LEXEME_END) {
        if (p->at->kind == LEXEME_TEXT) {
            p->rt->line = p->at->line;
            tail = parser_append(tail, output_of(p, parser_constant(p, p->at->content)));
            p->at = p->at->next;
        } else if (parser_accept(p, "{{")) {
            tail = parser_append(tail, output_of(p, parse_tuple(p, parse_expression)));
            parser_expect(p, "}}");
        } else {
            parser_expect(p, "{%");
            if (sees_closing_tag(p))
                break;
            tail = parser_append(tail, parse_statement(p));
            parser_expect(p, "%}");
        }
    }
    runtime_leave(p->rt);
    return first;
}

/* From the end of the opening tag. */
static node *parse_body(parser *p, bool in_loop)
{
    bool outer = p->in_loop;
    parser_accept(p, ":");
    parser_expect(p, "%}");
    p->in_loop = in_loop;
    node *body = parse_statements(p);
    p->in_loop = outer;
    return body;
}

static node *parse_target(parser *p)
{
    if (!parser_accept(p, "("))
        return parse_variable(p);
    runtime_enter(p->rt);
    node *n = parse_tuple(p, parse_target);
    runtime_leave(p->rt);
    parser_expect(p, ")");
    return n;
}

static node *parse_set_target(parser *p)
{
    node *target = parse_target(p);
    if (target->kind != NODE_NAME || !parser_accept(p, "."))
        return target;
    node *n = parser_node(p, NODE_ATTRIBUTE);
    n->left = target;
    n->constant = parser_expect_name(p);
    return n;
}

static node *parse_if(parser *p)
{
    node *first = NULL, **branch = &first;
    do {
        node *n = *branch = parser_node(p, NODE_IF);
        n->condition = parse_tuple(p, parse_disjunction);
        n->body = parse_body(p, p->in_loop);
        branch = &n->otherwise;
    } while (parser_accept(p, "elif"));
    if (parser_accept(p, "else"))
        *branch = parse_body(p, p->in_loop);
    parser_expect(p, "endif");
    return first;
}

static node *parse_for(parser *p)
{
    node *n = parser_node(p, NODE_FOR);
    n->left = parse_tuple(p, parse_target);
    parser_expect(p, "in");
    n->right = parse_tuple(p, parse_disjunction);
    if (parser_accept(p, "if"))
        n->condition = parse_expression(p);
    n->variant = parser_accept(p, "recursive");
    n->body = parse_body(p, true);
    if (parser_accept(p, "else"))
        n->otherwise = parse_body(p, p->in_loop && !n->variant);
    parser_expect(p, "endfor");
    return n;
}

/* A block's output, passed through any filters in its opening tag. */
static node *parse_capture(parser *p, bool starts_with_filter, const char *end)
{
    node *capture = parser_node(p, NODE_CAPTURE),
         *n = starts_with_filter ? parse_filter(p, capture) : capture;
    while (parser_accept(p, "|"))
        n = parse_filter(p, n);
    capture->body = parse_body(p, false);
    parser_expect(p, end);
    return n;
}

static node *parse_set(parser *p)
{
    node *n = parser_node(p, NODE_SET);
    n->left = parse_tuple(p, parse_set_target);
    n->right = parser_accept(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, false, "endset");
    return n;
}

static node *parse_with(parser *p)
{
    node *n = parser_node(p, NODE_WITH), **tail = &n->list;
    while (!parser_sees(p, "%}")) {
        if (n->list)
            parser_expect(p, ",");
        node *set = parser_node(p, NODE_SET);
        set->left = parse_tuple(p, parse_target);
        parser_expect(p, "=");
        set->right = parse_expression(p);
        tail = parser_append(tail, set);
    }
    n->body = parse_body(p, p->in_loop);
    parser_expect(p, "endwith");
    return n;
}

/* After the opening bracket. */
static node *parse_parameters(parser *p)
{
    node *first = NULL, **tail = &first;
    for (bool after_default = false; !parser_accept(p, ")");) {
        if (first)
            parser_expect(p, ",");
        node *parameter = parse_variable(p);
        if (parser_accept(p, "="))
            parameter->left = parse_expression(p);
        else if (after_default)
            runtime_fail(p->rt, "the parameter '%.*s' needs a default", TEXT_OF(parameter->constant));
        after_default = parameter->left != NULL;
        tail = parser_append(tail, parameter);
    }
    return first;
}

static node *parse_macro_body(parser *p, value name, node *parameters, const char *end)
{
    node *n = parser_node(p, NODE_MACRO);
    int outer = p->mentioned;
    p->mentioned = 0;
    n->constant = name;
    n->list = parameters;
    n->body = parse_body(p, false);
    n->variant = p->mentioned;
    for (const node *parameter = parameters; parameter; parameter = parameter->next)
        if (parameter->symbol < N_FIXED_SYMBOLS)
            n->variant &= ~(1 << parameter->symbol);
    p->mentioned |= outer;
    parser_expect(p, end);
    return n;
}

static node *parse_macro(parser *p)
{
    node *n = parser_node(p, NODE_SET);
    n->left = parse_variable(p);
    parser_expect(p, "(");
    n->right = parse_macro_body(p, n->left->constant, parse_parameters(p), "endmacro");
    return n;
}

/* The block becomes a macro, passed as the argument `caller`. */
static node *parse_call(parser *p)
{
    node *parameters = parser_accept(p, "(") ? parse_parameters(p) : NULL;
    node *call_node = parse_expression(p), *caller = parser_node(p, NODE_KEYWORD);
    if (call_node->kind != NODE_CALL)
        runtime_fail(p->rt, "'call' needs a call");
    caller->constant = value_literal("caller");
    caller->left = parse_macro_body(p, caller->constant, parameters, "endcall");
    caller->next = call_node->list;
    call_node->list = caller;
    return output_of(p, call_node);
}

static node *parse_statement(parser *p)
{
    if (parser_accept(p, "if"))
        return parse_if(p);
    if (parser_accept(p, "for"))
        return parse_for(p);
    if (parser_accept(p, "set"))
        return parse_set(p);
    if (parser_accept(p, "with"))
        return parse_with(p);
    if (parser_accept(p, "macro"))
        return parse_macro(p);
    if (parser_accept(p, "call"))
        return parse_call(p);
    if (parser_accept(p, "filter"))
        return output_of(p, parse_capture(p, true, "endfilter"));
    if (parser_accept(p, "generation"))
        return output_of(p, parse_capture(p, false, "endgeneration"));
    value name = parser_expect_name(p);
    if (!value_is_text(name, "break") && !value_is_text(name, "continue"))
        runtime_fail(p->rt, "the tag '%.*s' is not supported", TEXT_OF(name));
    if (!p->in_loop)
        runtime_fail(p->rt, "'%.*s' is not directly inside a loop", TEXT_OF(name));
    return parser_node(p, value_is_text(name, "break") ? NODE_BREAK : NODE_CONTINUE);
}

syntax_tree syntax_parse(runtime *rt, value source)
{
    static const char *const fixed[N_FIXED_SYMBOLS] = {"loop", "varargs", "kwargs", "caller"};
    parser p = {.rt = rt, .at = lexer_split(rt, source), .symbols_start = items_begin(rt)};
    for (size_t i = 0; i < COUNT_OF(fixed); i++)
        items_add(rt, value_literal(fixed[i]));
    const node *body = parse_statements(&p);
    if (p.at->kind != LEXEME_END)
        runtime_fail(rt, "'%.*s' closes nothing", TEXT_OF(p.at->content));
    value symbols = items_end(rt, p.symbols_start, VALUE_LIST);
    return (syntax_tree){body, symbols, syntax_find_shadowed(rt, body, symbols.length)};
}
