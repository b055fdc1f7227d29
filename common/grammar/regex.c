#include "grammar/regex.h"

#include <ctype.h>

#include "base/macros.h"

enum { END = -1, NOT_ONE = -1, MAX_COUNT = 1000000 };

typedef struct {
    grammar_builder *b;
    text_span text;
    size_t at;
    const char *keyword;
} parser;

/* A node, and the lengths of its texts. */
typedef struct {
    grammar_node node;
    count_range length;
} fragment;

typedef struct {
    fragment atom;
    count_range count;
} piece;

typedef VEC(piece) piece_vec;

static void refuse(parser *p, const char *what)
{
    builder_fail(p->b, "\"%s\" has an unsupported or malformed part: %s, near byte %zu", p->keyword, what,
                 p->at);
}

/* After a failure the pattern seems to end. */
static int peek(const parser *p)
{
    return p->at < p->text.length && !p->b->failed ? (uint8_t)p->text.data[p->at] : END;
}

static bool skip(parser *p, const char *prefix)
{
    size_t length = strlen(prefix);
    bool found =
        peek(p) != END && length <= p->text.length - p->at && !memcmp(p->text.data + p->at, prefix, length);
    p->at += found ? length : 0;
    return found;
}

static int32_t take(parser *p)
{
    if (peek(p) != END)
        return utf8_next(p->text, &p->at);
    refuse(p, "it ends too early");
    return 0;
}

static int32_t take_hex(parser *p, int n_digits)
{
    int32_t code = 0;
    for (; n_digits && isxdigit(peek(p)); n_digits--) {
        int digit = tolower(take(p));
        code = 16 * code + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    if (n_digits || (code >= FIRST_SURROGATE && code <= LAST_SURROGATE))
        refuse(p, "an escape does not name a character");
    return code;
}

static void add_named_class(word_vec *set, int letter)
{
    static const int32_t DIGITS[] = {'0', '9'}, WORD[] = {'0', '9', 'A', 'Z', '_', '_', 'a', 'z'};
    static const int32_t SPACES[] = {'\t',   '\r',   ' ',    ' ',    0xa0,   0xa0,   0x1680, 0x1680, 0x2000,
                                     0x200a, 0x2028, 0x2029, 0x202f, 0x202f, 0x205f, 0x205f, 0x3000, 0x3000};
    /* Engines disagree on whether these are white space, so neither \s nor \S gives them. */
    static const int32_t DISPUTED[] = {0x1c, 0x1f, 0x85, 0x85, 0xfeff, 0xfeff};
    word_vec named = {0};
    if (tolower(letter) == 'd')
        vec_append(&named, DIGITS, COUNT_OF(DIGITS));
    else if (tolower(letter) == 'w')
        vec_append(&named, WORD, COUNT_OF(WORD));
    else
        vec_append(&named, SPACES, COUNT_OF(SPACES));
    if (letter == 'S')
        vec_append(&named, DISPUTED, COUNT_OF(DISPUTED));
    charset_tidy(&named);
    if (isupper(letter))
        charset_negate(&named);
    vec_append(set, named.items, named.count);
    vec_free(&named);
}

/* Returns one character, or adds a class such as \d to `set` and returns NOT_ONE. */
static int32_t take_member(parser *p, word_vec *set)
{
    static const char LETTERS[] = "tnvfr";
    if (!skip(p, "\\"))
        return take(p);
    int32_t code = take(p);
    if (code > 0x7f || !isalnum(code))
        return code;
    if (code == 'x' || code == 'u')
        return take_hex(p, code == 'x' ? 2 : 4);
    if (strchr(LETTERS, code))
        return '\t' + (int32_t)(strchr(LETTERS, code) - LETTERS);
    if (strchr("dwsDWS", code))
        add_named_class(set, code);
    else
        refuse(p, "back-references, boundaries and Unicode properties are not supported");
    return NOT_ONE;
}

static void take_class(parser *p, word_vec *set)
{
    bool negated = skip(p, "^");
    if (peek(p) == ']')
        refuse(p, "a class is empty");
    while (builder_spend(p->b, 16) && !skip(p, "]")) {
        if (skip(p, "[:") || skip(p, "&&"))
            refuse(p, "named and intersected classes are not supported");
        int32_t first = take_member(p, set), last = first;
        if (first == NOT_ONE)
            continue;
        if (skip(p, "-")) {
            last = peek(p) == ']' ? NOT_ONE : take_member(p, set);
            if (last == NOT_ONE) {
                charset_add(set, '-', '-');
                last = first;
            }
        }
        if (last < first)
            refuse(p, "a range runs backwards");
        charset_add(set, first, last);
    }
    charset_tidy(set);
    if (negated)
        charset_negate(set);
}

static fragment take_character(parser *p)
{
    static const int32_t LINE_ENDS[] = {'\n', '\n', '\r', '\r', 0x2028, 0x2029};
    word_vec set = {0};
    if (skip(p, "[")) {
        take_class(p, &set);
    } else if (skip(p, ".")) {
        vec_append(&set, LINE_ENDS, COUNT_OF(LINE_ENDS));
        charset_negate(&set);
    } else {
        int32_t code = take_member(p, &set);
        if (code != NOT_ONE)
            charset_add(&set, code, code);
    }
    return (fragment){syntax_take_character(p->b, &set), {1, 1}};
}

static fragment take_alternatives(parser *p, const count_range *whole_length);

static fragment take_atom(parser *p)
{
    if (peek(p) > 0 && strchr("*+?", peek(p)))
        refuse(p, "a quantifier has nothing to repeat");
    if (peek(p) == '^' || peek(p) == '$')
        refuse(p, "anchors are supported only at the two ends");
    if (!skip(p, "("))
        return take_character(p);
    if (skip(p, "?<=") || skip(p, "?<!") || skip(p, "?=") || skip(p, "?!"))
        refuse(p, "look-arounds are not supported");
    if (skip(p, "?<") || skip(p, "?P<"))
        while (take(p) != '>' && !p->b->failed)
            ;
    else if (!skip(p, "?:") && skip(p, "?"))
        refuse(p, "flags are not supported");
    fragment group = take_alternatives(p, NULL);
    if (!skip(p, ")"))
        refuse(p, "a group is not closed");
    return group;
}

static int take_number(parser *p)
{
    int number = 0;
    if (!isdigit(peek(p)))
        refuse(p, "a count is malformed");
    while (isdigit(peek(p)))
        if ((number = 10 * number + take(p) - '0') > MAX_COUNT)
            refuse(p, "a count is too large");
    return number;
}

static count_range take_quantifier(parser *p)
{
    count_range count = {1, 1};
    if (skip(p, "*")) {
        count = ANY_COUNT;
    } else if (skip(p, "+")) {
        count.max = GRAMMAR_UNBOUNDED;
    } else if (skip(p, "?")) {
        count.min = 0;
    } else if (skip(p, "{")) {
        count.min = count.max = take_number(p);
        if (skip(p, ","))
            count.max = peek(p) == '}' ? GRAMMAR_UNBOUNDED : take_number(p);
        if (!skip(p, "}") || count.min > count.max)
            refuse(p, "a count is malformed");
    } else {
        return count;
    }
    skip(p, "?"); /* A lazy quantifier matches the same strings. */
    return count;
}

static int capped(int64_t length)
{
    return (int)MIN(length, GRAMMAR_UNBOUNDED);
}

static count_range total_length(const piece_vec *pieces, const piece *left_out)
{
    count_range total = {0, 0};
    for (const piece *at = pieces->items; at && at < pieces->items + pieces->count; at++) {
        if (at == left_out)
            continue;
        total.min = capped(total.min + (int64_t)at->atom.length.min * at->count.min);
        total.max = capped(total.max + (int64_t)at->atom.length.max * at->count.max);
    }
    return total;
}

/* Exact only when a single repeated character decides the length. */
static void fit_length(parser *p, piece_vec *pieces, count_range wanted)
{
    count_range total = total_length(pieces, NULL);
    if (wanted.min <= total.min && total.max <= wanted.max)
        return;
    piece *elastic = NULL;
    for (size_t i = 0; i < pieces->count; i++)
        if (pieces->items[i].count.min < pieces->items[i].count.max)
            elastic = &pieces->items[i];
    count_range others = total_length(pieces, elastic);
    if (!elastic || elastic->atom.length.min != 1 || elastic->atom.length.max != 1 ||
        others.min != others.max) {
        builder_fail(p->b, "\"%s\" is not supported together with this \"%s\"",
                     wanted.min > total.min ? "minLength" : "maxLength", p->keyword);
        return;
    }
    elastic->count.min = MAX(elastic->count.min, wanted.min - others.min);
    if (wanted.max != GRAMMAR_UNBOUNDED)
        elastic->count.max = MIN(elastic->count.max, wanted.max - others.max);
}

static bool ends_alternative(const parser *p)
{
    return peek(p) == END || peek(p) == '|' || peek(p) == ')';
}

/* `whole_length` is NULL inside a group. Outside, any text may stand where there is no anchor. */
static fragment take_sequence(parser *p, const count_range *whole_length)
{
    piece padding = {{syntax_any_character(p->b), {1, 1}}, ANY_COUNT};
    piece_vec pieces = {0};
    bool closed = !whole_length;
    if (whole_length && !skip(p, "^"))
        vec_push(&pieces, padding);
    while (!ends_alternative(p)) {
        if (whole_length && skip(p, "$")) {
            closed = true;
            if (!ends_alternative(p))
                refuse(p, "anchors are supported only at the two ends");
        } else {
            piece next = {.atom = take_atom(p)};
            next.count = take_quantifier(p);
            vec_push(&pieces, next);
        }
    }
    if (!closed)
        vec_push(&pieces, padding);
    if (whole_length)
        fit_length(p, &pieces, *whole_length);
    word_vec parts = {0};
    for (size_t i = 0; i < pieces.count; i++) {
        const piece *each = &pieces.items[i];
        vec_push(&parts, grammar_repeat(p->b, each->atom.node, each->count.min, each->count.max));
    }
    fragment all = {builder_take_sequence(p->b, &parts), total_length(&pieces, NULL)};
    vec_free(&pieces);
    return all;
}

static fragment take_alternatives(parser *p, const count_range *whole_length)
{
    fragment any = {NODE_NOTHING, {GRAMMAR_UNBOUNDED, 0}};
    if (!builder_descend(p->b))
        return any;
    word_vec options = {0};
    do {
        fragment option = take_sequence(p, whole_length);
        vec_push(&options, option.node);
        any.length =
            (count_range){MIN(any.length.min, option.length.min), MAX(any.length.max, option.length.max)};
    } while (builder_spend(p->b, 8) && skip(p, "|"));
    any.node = builder_ascend(p->b, builder_take_choice(p->b, &options));
    return any;
}

grammar_node regex_compile(grammar_builder *b, text_span pattern, count_range length, const char *keyword)
{
    parser p = {b, pattern, 0, keyword};
    builder_spend(b, pattern.length);
    grammar_node node = take_alternatives(&p, &length).node;
    if (peek(&p) != END)
        refuse(&p, "a group is not opened");
    return node;
}
