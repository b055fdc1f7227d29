/* What the statement parser takes from the expression parser. */
#pragma once

#include "router/template/lexer.h"
#include "router/template/syntax.h"

typedef struct {
    runtime *rt;
    const lexeme *at;
    size_t symbols_start; /* The names so far are a list under construction. */
    int mentioned;        /* A bit for each fixed symbol seen in the current macro. */
    bool in_loop;
} parser;

/* Whether the next lexeme is this name or symbol. `accept` and `expect` also move past it. */
bool parser_sees(const parser *p, const char *word);
bool parser_accept(parser *p, const char *word);
void parser_expect(parser *p, const char *word);
value parser_expect_name(parser *p);

node *parser_node(parser *p, node_kind kind);
node *parser_constant(parser *p, value constant);

/* Links `item` at `tail`, and returns the new tail. */
static inline node **parser_append(node **tail, node *item)
{
    CHECK(item);
    *tail = item;
    return &item->next;
}

node *parse_variable(parser *p);
node *parse_expression(parser *p);

/* An expression that stops at `if`. */
node *parse_disjunction(parser *p);

/* One item, or a tuple of several without brackets. */
node *parse_tuple(parser *p, node *(*parse_item)(parser *p));

/* A filter's name and arguments. */
node *parse_filter(parser *p, node *operand);
