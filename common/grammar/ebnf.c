/* Grammars in GBNF: rules of the form `name ::= alternatives`, of which `root` is the whole text. */
#include <ctype.h>

#include "base/macros.h"
#include "grammar/regex.h"

enum { MAX_COUNT = 1000000 };

typedef struct {
    grammar_builder *b;
    const char *start, *at, *end;
    json_t *rules, *undefined; /* by name: each one's node, and the set of those only used so far */
} parser;

static void refuse(const parser *p, const char *what)
{
    int line = 1;
    for (const char *at = p->start; at < p->at && !p->b->failed; at++)
        line += *at == '\n';
    builder_fail(p->b, "the grammar is not GBNF: %s, in line %d", what, line);
}

/* Skips white space and comments. After a failure the source seems to end. */
static int peek(parser *p)
{
    for (bool comment = false; p->at < p->end; p->at++) {
        comment = *p->at == '#' || (comment && *p->at != '\n');
        if (!comment && !isspace((uint8_t)*p->at))
            return p->b->failed ? 0 : (uint8_t)*p->at;
    }
    return 0;
}

static bool skip(parser *p, const char *text)
{
    size_t length = strlen(text);
    bool found = peek(p) && length <= (size_t)(p->end - p->at) && !memcmp(p->at, text, length);
    p->at += found ? length : 0;
    return found;
}

static text_span take_name(parser *p)
{
    peek(p);
    text_span name = {p->at, 0};
    for (; p->at < p->end && (isalnum((uint8_t)*p->at) || *p->at == '-' || *p->at == '_'); p->at++)
        name.length++;
    return name;
}

static grammar_node rule_named(parser *p, text_span name)
{
    const json_t *known = json_object_getn(p->rules, name.data, name.length);
    if (known)
        return (grammar_node)json_integer_value(known);
    grammar_node node = builder_forward(p->b);
    builder_spend(p->b, 64);
    json_object_setn_new(p->rules, name.data, name.length, json_integer(node));
    json_object_setn_new(p->undefined, name.data, name.length, json_true());
    return node;
}

/* A literal or a class has a pattern's escapes, so it is read as one. */
static grammar_node take_terminal(parser *p)
{
    char close = *p->at == '[' ? ']' : *p->at;
    buf pattern = {0};
    buf_append_text(&pattern, close == ']' ? "[" : "");
    for (p->at++; p->at < p->end && *p->at != close; p->at++) {
        if (*p->at == '\\' && p->at + 1 < p->end)
            buf_append_byte(&pattern, *p->at++);
        else if (ispunct((uint8_t)*p->at) && (close != ']' || *p->at == '[' || *p->at == '&'))
            buf_append_byte(&pattern, '\\');
        buf_append_byte(&pattern, *p->at);
    }
    if (p->at == p->end)
        refuse(p, "a literal or a class is not closed");
    else
        p->at++;
    buf_append_text(&pattern, close == ']' ? "]" : "");
    term t = regex_parse(p->b, (text_span){buf_text(&pattern), pattern.length}, "grammar");
    buf_free(&pattern);
    return term_grammar(p->b, t, ANY_COUNT, SPELT_BARE);
}

static int take_number(parser *p, int absent)
{
    int number = isdigit(peek(p)) ? 0 : absent;
    for (; p->at < p->end && isdigit((uint8_t)*p->at) && number <= MAX_COUNT; p->at++)
        number = 10 * number + *p->at - '0';
    return number;
}

static grammar_node take_quantifiers(parser *p, grammar_node item)
{
    for (int mark; (mark = peek(p)) && strchr("*+?{", mark);) {
        count_range count = {mark == '+', mark == '?' ? 1 : GRAMMAR_UNBOUNDED};
        p->at++;
        if (mark == '{') {
            count.min = take_number(p, 0);
            count.max = skip(p, ",") ? take_number(p, GRAMMAR_UNBOUNDED) : count.min;
            if (!skip(p, "}") || count.min > count.max)
                refuse(p, "a count is malformed");
        }
        item = grammar_repeat(p->b, item, count.min, count.max);
    }
    return item;
}

static grammar_node take_alternatives(parser *p, grammar_node rule);

/* NODE_UNSEEN where the sequence ends. */
static grammar_node take_item(parser *p)
{
    int next = peek(p);
    if (next == '"' || next == '\'' || next == '[')
        return take_terminal(p);
    if (skip(p, "."))
        return term_grammar(p->b, TERM_ANY_CHARACTER, ANY_COUNT, SPELT_BARE);
    if (skip(p, "(")) {
        grammar_node group = take_alternatives(p, NODE_UNSEEN);
        if (!skip(p, ")"))
            refuse(p, "a group is not closed");
        return group;
    }
    text_span name = take_name(p);
    if (name.length && !p->b->failed && !skip(p, "::="))
        return rule_named(p, name);
    p->at = name.data;
    return NODE_UNSEEN;
}

/* Direct left recursion of `rule` becomes a loop: a ::= a x | y is a ::= y x*. */
static grammar_node take_alternatives(parser *p, grammar_node rule)
{
    grammar_builder *b = p->b;
    if (!builder_descend(b))
        return NODE_NOTHING;
    word_vec heads = {0}, tails = {0};
    do {
        word_vec parts = {0};
        for (grammar_node item; builder_spend(b, 4) && (item = take_item(p)) != NODE_UNSEEN;) {
            item = take_quantifiers(p, item);
            vec_push(&parts, item);
        }
        bool recurs = parts.count && parts.items[0] == rule;
        if (recurs)
            parts.items[0] = NODE_EMPTY;
        grammar_node option = builder_take_sequence(b, &parts);
        word_vec *options = recurs ? &tails : &heads;
        vec_push(options, option);
    } while (skip(p, "|"));
    grammar_node head = builder_take_choice(b, &heads);
    return builder_ascend(b,
                          GRAMMAR_SEQUENCE(b, head, builder_any_number(b, builder_take_choice(b, &tails))));
}

static void take_rule(parser *p)
{
    text_span name = take_name(p);
    if (!name.length || !skip(p, "::=")) {
        refuse(p, "a rule must start with its name and ::=");
        return;
    }
    grammar_node rule = rule_named(p, name);
    if (json_object_deln(p->undefined, name.data, name.length) != 0)
        refuse(p, "a rule is defined twice");
    builder_define(p->b, rule, take_alternatives(p, rule));
}

grammar_node grammar_ebnf(grammar_builder *b, const char *source, size_t length)
{
    parser p = {b, source, source, source + length, json_object(), json_object()};
    builder_spend(b, length);
    p.at += utf8_mark_length((text_span){source, length});
    while (peek(&p) || (p.at < p.end && !b->failed))
        take_rule(&p);
    const json_t *root = json_object_get(p.rules, "root");
    void *missing = json_object_iter(p.undefined);
    if (missing || !root)
        builder_fail(b, "the grammar has no rule named \"%.64s\"",
                     missing ? json_object_iter_key(missing) : "root");
    grammar_node node = (grammar_node)json_integer_value(root);
    json_decref(p.rules);
    json_decref(p.undefined);
    return node;
}
