#include "router/template/lexer.h"

#include <ctype.h>
#include <errno.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "router/template/build.h"
#include "router/template/unicode.h"

typedef struct {
    runtime *rt;
    value source; /* A NUL follows it, so looking one byte ahead is safe. */
    size_t at;
    const lexeme **tail;
} lexer;

static lexeme *emit(lexer *l, lexeme_kind kind, value content)
{
    lexeme *fresh = RUNTIME_NEW(l->rt, lexeme, .kind = kind, .line = l->rt->line, .content = content);
    *l->tail = fresh;
    l->tail = &fresh->next;
    return fresh;
}

static void move_to(lexer *l, size_t at)
{
    for (; l->at < at; l->at++)
        l->rt->line += l->source.text[l->at] == '\n';
}

static bool matches(const lexer *l, size_t at, const char *text)
{
    return strncmp(l->source.text + at, text, strlen(text)) == 0;
}

static size_t skip_spaces(const lexer *l, size_t at)
{
    for (size_t next = at; at < l->source.length && unicode_is_space(unicode_next(l->source, &next));)
        at = next;
    return at;
}

static size_t skip_sign(const lexer *l, size_t at)
{
    return at + (matches(l, at, "-") || matches(l, at, "+"));
}

/* If the tag closes at `at`, where the text after it starts; else 0. */
static size_t match_close(const lexer *l, size_t at, const char *close)
{
    bool is_block = close[0] != '}';
    if (matches(l, at, close))
        return at + 2 + (is_block && matches(l, at + 2, "\n"));
    if (matches(l, at, "-") && matches(l, at + 1, close))
        return skip_spaces(l, at + 3);
    return is_block && matches(l, at, "+") && matches(l, at + 1, close) ? at + 3 : 0;
}

/* If a block tag at `tag` starts with `word`, where the rest of the tag starts; else 0. */
static size_t match_block(const lexer *l, size_t tag, const char *word)
{
    if (!matches(l, tag, "{%"))
        return 0;
    size_t at = skip_spaces(l, skip_sign(l, tag + 2));
    return matches(l, at, word) ? skip_spaces(l, at + strlen(word)) : 0;
}

/* Emits the text before the tag at `tag`, less the white space that the tag removes. */
static void lex_text(lexer *l, size_t tag)
{
    value text = text_part(l->source, l->at, tag);
    size_t kept = unicode_strip(l->rt, text, ABSENT, SIDE_RIGHT).length;
    if (tag == l->source.length || (!matches(l, tag + 2, "-") && matches(l, tag, "{{")) ||
        matches(l, tag + 2, "+")) {
        kept = text.length;
    } else if (!matches(l, tag + 2, "-")) {
        size_t line_start = tag;
        while (line_start > l->at + kept && !matches(l, line_start - 1, "\n"))
            line_start--;
        kept = line_start == 0 || matches(l, line_start - 1, "\n") ? line_start - l->at : text.length;
    }
    if (kept)
        emit(l, LEXEME_TEXT, text_part(text, 0, kept));
    move_to(l, tag);
}

static void lex_raw(lexer *l, size_t rest)
{
    move_to(l, matches(l, rest, "-") ? skip_spaces(l, rest + 3) : rest + 2);
    for (size_t tag = l->at; tag < l->source.length; tag++) {
        size_t close = match_block(l, tag, "endraw"), end = close ? match_close(l, close, "%}") : 0;
        if (end) {
            lex_text(l, tag);
            move_to(l, end);
            return;
        }
    }
    runtime_fail(l->rt, "'raw' has no 'endraw'");
}

static void lex_comment(lexer *l)
{
    for (size_t at = skip_sign(l, l->at + 2); at < l->source.length; at++) {
        size_t end = match_close(l, at, "#}");
        if (end) {
            move_to(l, end);
            return;
        }
    }
    runtime_fail(l->rt, "a comment is not closed");
}

static int digit_value(char c)
{
    return c >= '0' && c <= '9' ? c - '0' : isxdigit((unsigned char)c) ? (c | 0x20) - 'a' + 10 : 16;
}

static size_t lex_numeric_escape(lexer *l, size_t at, int base, int min_digits, int max_digits)
{
    uint32_t c = 0;
    int n = 0;
    for (; n < max_digits && digit_value(l->source.text[at]) < base; n++)
        c = c * base + digit_value(l->source.text[at++]);
    if (n < min_digits)
        runtime_fail(l->rt, "a string has a truncated escape");
    text_add_code_point(l->rt, (int32_t)c);
    return at;
}

/* `at` is just past the backslash. */
static size_t lex_escape(lexer *l, size_t at)
{
    static const char escaped[] = "\\'\"abfnrtv", plain[] = "\\'\"\a\b\f\n\r\t\v";
    size_t next = at;
    int32_t c = unicode_next(l->source, &next);
    const char *known = c > 0 && c < 0x80 ? strchr(escaped, c) : NULL;
    int n_digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (n_digits)
        return lex_numeric_escape(l, next, 16, n_digits, n_digits);
    if (c >= '0' && c <= '7')
        return lex_numeric_escape(l, at, 8, 1, 3);
    if (c == 'N')
        runtime_fail(l->rt, "the escape '\\N' is not supported");
    if (known)
        text_add_code_point(l->rt, plain[known - escaped]);
    else if (c >= 0x80) /* Jinja escapes such a character first, and the backslash then cancels that. */
        text_add_format(l->rt, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)c);
    else if (c != '\n')
        text_add(l->rt, text_part(l->source, at - 1, next));
    return next;
}

static size_t lex_string(lexer *l)
{
    size_t start = text_begin(l->rt), at = l->at + 1;
    while (l->source.text[at] != l->source.text[l->at]) {
        if (at + 1 >= l->source.length)
            runtime_fail(l->rt, "a string is not closed");
        if (matches(l, at, "\\"))
            at = lex_escape(l, at + 1);
        else
            text_add_code_point(l->rt, unicode_next(l->source, &at));
    }
    emit(l, LEXEME_STRING, text_end(l->rt, start));
    return at + 1;
}

static size_t skip_digits(const lexer *l, size_t at, int base)
{
    const char *text = l->source.text;
    while (digit_value(text[at]) < base)
        at += text[at + 1] == '_' && digit_value(text[at + 2]) < base ? 2 : 1;
    return at;
}

static size_t skip_fraction_and_exponent(const lexer *l, size_t at)
{
    if (matches(l, at, ".") && skip_digits(l, at + 1, 10) > at + 1)
        at = skip_digits(l, at + 1, 10);
    if (!matches(l, at, "e") && !matches(l, at, "E"))
        return at;
    size_t digits = skip_sign(l, at + 1), end = skip_digits(l, digits, 10);
    return end > digits ? end : at;
}

static size_t lex_number(lexer *l)
{
    int prefix = matches(l, l->at, "0") ? l->source.text[l->at + 1] | 0x20 : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    size_t from = l->at + (base == 10 ? 0 : 2), whole_end = skip_digits(l, from, base);
    /* In `pairs.0.1` the digits are two subscripts. */
    size_t end =
        base == 10 && !matches(l, from - 1, ".") ? skip_fraction_and_exponent(l, whole_end) : whole_end;
    value spelling = text_part(l->source, from, end);
    const char *digits =
        text_terminated(l->rt, unicode_replace(l->rt, spelling, value_literal("_"), value_literal(""), -1));
    errno = 0;
    value number =
        end > whole_end ? value_float(strtod(digits, NULL)) : value_int(strtoll(digits, NULL, base));
    if (number.kind == VALUE_INT &&
        (errno || !digits[0] || (base == 10 && digits[0] == '0' && number.integer)))
        runtime_fail(l->rt, "'%s' is not a 64-bit integer", digits);
    emit(l, LEXEME_NUMBER, number);
    return end;
}

static size_t skip_name(const lexer *l, size_t at)
{
    for (size_t next = at; at < l->source.length; at = next) {
        int32_t c = unicode_next(l->source, &next);
        if (c != '_' && !unicode_is_letter(c) && !unicode_is_digit(c))
            break;
    }
    return at;
}

static size_t lex_symbol(lexer *l, int *n_open)
{
    static const char *const symbols[] = {"//", "**", "==", "!=", ">=", "<=", "+", "-", "/",
                                          "*",  "%",  "~",  "[",  "]",  "(",  ")", "{", "}",
                                          ">",  "<",  "=",  ".",  ":",  "|",  ","};
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        if (matches(l, l->at, symbols[i])) {
            *n_open += (strchr("([{", symbols[i][0]) != NULL) - (strchr(")]}", symbols[i][0]) != NULL);
            emit(l, LEXEME_SYMBOL, value_literal(symbols[i]));
            return l->at + strlen(symbols[i]);
        }
    }
    size_t end = l->at;
    unicode_next(l->source, &end);
    runtime_fail(l->rt, "unexpected character '%.*s'", TEXT_OF(text_part(l->source, l->at, end)));
}

static size_t lex_word(lexer *l, int *n_open)
{
    if (digit_value(l->source.text[l->at]) < 10)
        return lex_number(l);
    if (matches(l, l->at, "'") || matches(l, l->at, "\""))
        return lex_string(l);
    size_t end = skip_name(l, l->at);
    if (end == l->at)
        return lex_symbol(l, n_open);
    emit(l, LEXEME_NAME, text_part(l->source, l->at, end));
    return end;
}

static void lex_tag(lexer *l, const char *open, const char *close)
{
    emit(l, LEXEME_SYMBOL, value_literal(open));
    move_to(l, skip_spaces(l, skip_sign(l, l->at + 2)));
    /* An unclosed tag is left for the parser, which knows what it expected. */
    for (int n_open = 0; l->at < l->source.length;) {
        size_t end = n_open <= 0 ? match_close(l, l->at, close) : 0;
        if (end) {
            emit(l, LEXEME_SYMBOL, value_literal(close));
            move_to(l, end);
            return;
        }
        move_to(l, skip_spaces(l, lex_word(l, &n_open)));
    }
}

/* Jinja reads every kind of line end as "\n", and drops the last. */
static value normalize(runtime *rt, value source)
{
    size_t start = text_begin(rt);
    for (size_t at = 0; at < source.length;) {
        size_t before = at;
        int32_t c = unicode_next(source, &at);
        if (c == UTF8_REPLACEMENT && at == before + 1)
            runtime_fail(rt, "the text is not UTF-8");
        at += c == '\r' && at < source.length && source.text[at] == '\n';
        bool ends_line = c == '\r' || c == '\n';
        rt->line += ends_line;
        if (!ends_line || at < source.length)
            text_add_code_point(rt, ends_line ? '\n' : c);
    }
    text_add_code_point(rt, 0);
    value terminated = text_end(rt, start);
    return text_part(terminated, 0, terminated.length - 1);
}

const lexeme *lexer_split(runtime *rt, value source)
{
    const lexeme *first = NULL;
    rt->line = 1;
    lexer l = {.rt = rt, .source = normalize(rt, source), .tail = &first};
    rt->line = 1;
    while (l.at < l.source.length) {
        size_t tag = l.at;
        while (tag < l.source.length && !matches(&l, tag, "{{") && !matches(&l, tag, "{%") &&
               !matches(&l, tag, "{#"))
            tag++;
        lex_text(&l, tag);
        size_t raw = match_block(&l, tag, "raw");
        if (raw && (matches(&l, raw, "%}") || matches(&l, raw, "-%}")))
            lex_raw(&l, raw);
        else if (matches(&l, tag, "{#"))
            lex_comment(&l);
        else if (matches(&l, tag, "{%"))
            lex_tag(&l, "{%", "%}");
        else if (matches(&l, tag, "{{"))
            lex_tag(&l, "{{", "}}");
    }
    lexeme *end = emit(&l, LEXEME_END, value_literal(""));
    end->next = end;
    return first;
}
