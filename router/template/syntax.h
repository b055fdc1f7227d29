/* A parsed template. It lives in the runtime that parsed it and never changes. */
#pragma once

#include "router/template/value.h"

/* The comments name the fields that each kind uses. */
typedef enum {
    NODE_CONSTANT,   /* constant */
    NODE_NAME,       /* symbol; constant is its spelling */
    NODE_COLLECTION, /* list, with a dict's keys and values in turn; variant is a value_kind */
    NODE_ATTRIBUTE,  /* left.constant */
    NODE_ITEM,       /* left[right] */
    NODE_SLICE,      /* left[list], where the list is start, stop and step */
    NODE_CALL,       /* left(list) */
    NODE_BUILTIN, /* left | constant(list), or with variant set, left is constant(list); builtin may be NULL
                   */
    NODE_KEYWORD, /* constant=left, among arguments */
    NODE_SPREAD,  /* *left among arguments, or **left if variant is set */
    NODE_SIGN,    /* +left, or -left if variant is set */
    NODE_NOT,     /* left */
    NODE_AND,     /* left, right */
    NODE_OR,      /* left, right */
    NODE_BINARY,  /* left, right; variant is an operator_kind */
    NODE_COMPARISON,  /* left, then a list of NODE_BINARY that have only a right */
    NODE_CONDITIONAL, /* left if condition else right */
    NODE_CAPTURE,     /* The output of body, as a string. */
    NODE_MACRO,       /* macro constant(list) body; parameters are names with a default in left */

    NODE_OUTPUT, /* left */
    NODE_IF,     /* condition, body, otherwise */
    NODE_FOR,    /* for left in right if condition, body, otherwise; variant is set if it is recursive */
    NODE_SET,    /* left = right */
    NODE_WITH,   /* with list, body; the list holds NODE_SET */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

/* The names that the engine binds have fixed symbols. A macro's variant has bit 1 << SYMBOL set for each of
 * them that its body mentions. */
enum { SYMBOL_LOOP, SYMBOL_VARARGS, SYMBOL_KWARGS, SYMBOL_CALLER, N_FIXED_SYMBOLS };

typedef struct node {
    node_kind kind;
    int line, variant;
    uint32_t symbol;
    value constant;
    const struct builtin *builtin;
    struct node *left, *right, *condition, *list, *body, *otherwise;
    struct node *next; /* In a list or a body. */
} node;

typedef struct {
    const node *body;
    value symbols;        /* A list of every variable's name. */
    const bool *shadowed; /* By symbol: whether a variable of that name is out of the template's sight. */
} syntax_tree;

syntax_tree syntax_parse(runtime *rt, value source);
const bool *syntax_find_shadowed(runtime *rt, const node *body, size_t n_symbols);
