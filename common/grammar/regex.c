#include "grammar/regex.h"

#include <ctype.h>
#include <utf8proc.h>

#include "base/macros.h"

enum { END = -1, NOT_ONE = -1, MAX_COUNT = 1000000 };

typedef struct {
    grammar_builder *b;
    text_span text;
    size_t at;
    const char *keyword;
    bool folds_case, dot_takes_all;
} parser;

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
    int64_t code = 0;
    for (; n_digits && isxdigit(peek(p)); n_digits--) {
        int digit = tolower(take(p));
        code = 16 * code + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    if (!n_digits && code <= MAX_CODE)
        return (int32_t)code;
    refuse(p, "an escape does not name a character");
    return 0;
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

/* After \p or \P. Only general categories, such as L or Nd, are known. */
static void add_category(parser *p, word_vec *set, bool negated)
{
    char name[3] = "";
    bool opened = skip(p, "{");
    for (size_t i = 0; i < sizeof name - 1 && isalpha(peek(p)); i++)
        name[i] = (char)take(p);
    word_vec named = {0};
    bool known = opened && *name && skip(p, "}") && builder_spend(p->b, MAX_CODE / 8);
    for (int32_t code = 0; known && code <= MAX_CODE; code++) {
        const char *category = utf8proc_category_string(code);
        if (category[0] != name[0] || (name[1] && category[1] != name[1]))
            continue;
        if (named.count && named.items[named.count - 1] == code - 1)
            named.items[named.count - 1] = code;
        else
            charset_add(&named, code, code);
    }
    if (!named.count)
        refuse(p, "a Unicode property is not a general category, such as \\p{L}");
    charset_tidy(&named);
    if (negated)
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
    if (code == 'x' || code == 'u' || code == 'U')
        return take_hex(p, code == 'x' ? 2 : code == 'u' ? 4 : 8);
    if (code == '0' && !isdigit(peek(p)))
        return 0;
    if (strchr(LETTERS, code))
        return '\t' + (int32_t)(strchr(LETTERS, code) - LETTERS);
    if (strchr("dwsDWS", code))
        add_named_class(set, code);
    else if (code == 'p' || code == 'P')
        add_category(p, set, code == 'P');
    else
        refuse(p, "back-references and boundaries are not supported");
    return NOT_ONE;
}

/* Adds the other case of each ASCII letter, if the pattern asks for that, and tidies the set. */
static void finish_set(const parser *p, word_vec *set)
{
    for (size_t i = 0, count = set->count; p->folds_case && i < count; i += 2) {
        int32_t first = set->items[i], last = set->items[i + 1];
        charset_add(set, MAX(first, 'a') + 'A' - 'a', MIN(last, 'z') + 'A' - 'a');
        charset_add(set, MAX(first, 'A') + 'a' - 'A', MIN(last, 'Z') + 'a' - 'A');
    }
    charset_tidy(set);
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
    finish_set(p, set);
    if (negated)
        charset_negate(set);
}

static term take_character(parser *p)
{
    static const int32_t LINE_ENDS[] = {'\n', '\n', '\r', '\r', 0x2028, 0x2029};
    word_vec set = {0};
    if (skip(p, "[")) {
        take_class(p, &set);
    } else if (skip(p, ".")) {
        vec_append(&set, LINE_ENDS, p->dot_takes_all ? 0 : COUNT_OF(LINE_ENDS));
        charset_negate(&set);
    } else {
        int32_t code = take_member(p, &set);
        if (code >= FIRST_SURROGATE && code <= LAST_SURROGATE)
            refuse(p, "an escape names half of a character");
        if (code != NOT_ONE)
            charset_add(&set, code, code);
        finish_set(p, &set);
    }
    return term_take_chars(p->b, &set);
}

static term take_alternatives(parser *p);

static term take_atom(parser *p)
{
    if (peek(p) > 0 && strchr("*+?", peek(p)))
        refuse(p, "a quantifier has nothing to repeat");
    if (skip(p, "^") || skip(p, "\\A"))
        return TERM_START;
    if (skip(p, "$") || skip(p, "\\Z") || skip(p, "\\z"))
        return TERM_END;
    if (!skip(p, "("))
        return take_character(p);
    bool wanted = skip(p, "?="), looks_ahead = wanted || skip(p, "?!");
    if (skip(p, "?<=") || skip(p, "?<!"))
        refuse(p, "look-behinds are not supported");
    if (skip(p, "?<") || skip(p, "?P<"))
        while (take(p) != '>' && !p->b->failed)
            ;
    else if (!skip(p, "?:") && skip(p, "?"))
        refuse(p, "the only flags are (?i) and (?s), at the start");
    term group = take_alternatives(p);
    if (!skip(p, ")"))
        refuse(p, "a group is not closed");
    return looks_ahead ? term_ahead(p->b, term_then(p->b, group, TERM_ANYTHING), wanted) : group;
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

/* Any other brace is itself. */
static bool opens_count(const parser *p)
{
    const char *at = p->text.data + p->at;
    return peek(p) == '{' && p->at + 1 < p->text.length && (isdigit((uint8_t)at[1]) || at[1] == ',');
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
    } else if (opens_count(p) && skip(p, "{")) {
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

static term take_sequence(parser *p)
{
    word_vec parts = {0};
    while (peek(p) != END && peek(p) != '|' && peek(p) != ')') {
        term atom = take_atom(p);
        count_range count = take_quantifier(p);
        vec_push(&parts, term_repeat(p->b, atom, count.min, count.max));
    }
    return term_take_sequence(p->b, &parts);
}

static term take_alternatives(parser *p)
{
    if (!builder_descend(p->b))
        return TERM_NOTHING;
    word_vec options = {0};
    do {
        term option = take_sequence(p);
        vec_push(&options, option);
    } while (builder_spend(p->b, 8) && skip(p, "|"));
    return builder_ascend(p->b, term_take_choice(p->b, &options));
}

term regex_parse(grammar_builder *b, text_span pattern, const char *keyword)
{
    parser p = {.b = b, .text = pattern, .keyword = keyword};
    builder_spend(b, pattern.length);
    bool both = skip(&p, "(?is)") || skip(&p, "(?si)");
    p.folds_case = both || skip(&p, "(?i)");
    p.dot_takes_all = both || skip(&p, "(?s)");
    term t = take_alternatives(&p);
    if (peek(&p) != END)
        refuse(&p, "a group is not opened");
    return t;
}

grammar_node grammar_regex(grammar_builder *b, const char *pattern, size_t length)
{
    term whole = regex_parse(b, (text_span){pattern, length}, "regex");
    return term_grammar(b, term_search(b, term_then(b, TERM_START, term_then(b, whole, TERM_END))), ANY_COUNT,
                        SPELT_BARE);
}

grammar_node grammar_text_without_words(grammar_builder *b, const json_t *words)
{
    static const char BEFORE[] = "(?s)(.*\\W)?", AFTER[] = "(?s)(\\W.*)?";
    word_vec options = {0};
    for (size_t i = 0; i < json_array_size(words); i++) {
        const json_t *word = json_array_get(words, i);
        vec_push(&options, term_literal(b, (text_span){json_string_value(word), json_string_length(word)}));
    }
    term found =
        term_then(b, term_take_choice(b, &options), regex_parse(b, (text_span){AFTER, strlen(AFTER)}, ""));
    found = term_then(b, regex_parse(b, (text_span){BEFORE, strlen(BEFORE)}, ""), found);
    return term_grammar(b, term_not(b, found), ANY_COUNT, SPELT_BARE);
}
