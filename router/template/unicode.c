#include "router/template/unicode.h"

#include <utf8proc.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "router/template/build.h"

enum {
    SCANNED_BYTES_PER_STEP = 8,
    CAPITAL_I_WITH_DOT = 0x130,
    COMBINING_DOT_ABOVE = 0x307,
    CAPITAL_SIGMA = 0x3a3,
    FINAL_SIGMA = 0x3c2,
};

int32_t unicode_next(value string, size_t *at)
{
    return utf8_next((text_span){string.text, string.length}, at);
}

int32_t unicode_previous(value string, size_t *at)
{
    return utf8_previous((text_span){string.text, string.length}, at);
}

size_t unicode_length(runtime *rt, value string)
{
    runtime_charge(rt, string.length / SCANNED_BYTES_PER_STEP);
    return utf8_count_characters(string.text, string.length);
}

size_t unicode_offset(runtime *rt, value string, size_t index)
{
    size_t at = 0;
    while (at < string.length && (utf8_continues(string.text[at]) || index-- > 0))
        at++;
    runtime_charge(rt, at / SCANNED_BYTES_PER_STEP);
    return at;
}

static bool in_categories(int32_t c, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(c);
    return category >= first && category <= last;
}

bool unicode_is_space(int32_t c)
{
    if (c < 0x80)
        return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ');
    return c == 0x85 || in_categories(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_letter(int32_t c)
{
    return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool unicode_is_digit(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_ND;
}

static bool is_title(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LT;
}

bool unicode_is_lower(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LL || (utf8proc_toupper(c) != c && !is_title(c));
}

bool unicode_is_upper(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LU || (utf8proc_tolower(c) != c && !is_title(c));
}

static bool is_cased(int32_t c)
{
    return unicode_is_lower(c) || unicode_is_upper(c) || is_title(c);
}

bool unicode_is_printable(int32_t c)
{
    return c == ' ' || in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool unicode_has_only_case(runtime *rt, value string, bool upper)
{
    runtime_charge(rt, string.length);
    bool found = false;
    for (size_t at = 0; at < string.length;) {
        int32_t c = unicode_next(string, &at);
        if (upper ? unicode_is_upper(c) : unicode_is_lower(c))
            found = true;
        else if (is_cased(c))
            return false;
    }
    return found;
}

static bool is_stripped(runtime *rt, int32_t c, value characters)
{
    runtime_charge(rt, 1 + characters.length);
    if (!value_is_given(characters))
        return unicode_is_space(c);
    for (size_t at = 0; at < characters.length;)
        if (unicode_next(characters, &at) == c)
            return true;
    return false;
}

value unicode_strip(runtime *rt, value string, value characters, int sides)
{
    if (value_is_given(characters))
        value_need_string(rt, characters);
    size_t from = 0, to = string.length;
    for (size_t at = from; (sides & SIDE_LEFT) && at < to; from = at)
        if (!is_stripped(rt, unicode_next(string, &at), characters))
            break;
    for (size_t at = to; (sides & SIDE_RIGHT) && at > from; to = at)
        if (!is_stripped(rt, unicode_previous(string, &at), characters))
            break;
    return text_part(string, from, MAX(from, to));
}

/* utf8proc maps cases one to one. The letters that grow in upper case, such as "ß" and "ﬁ", also grow when
 * folded, and into the same letters. */
static void add_upper(runtime *rt, int32_t c, bool title)
{
    int32_t folded[8];
    int boundary = 0;
    bool may_grow = c >= 0x80 && !unicode_is_upper(c);
    utf8proc_ssize_t n =
        may_grow ? utf8proc_decompose_char(c, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, &boundary) : 1;
    if (n <= 1) {
        text_add_code_point(rt, title ? utf8proc_totitle(c) : utf8proc_toupper(c));
        return;
    }
    for (utf8proc_ssize_t i = 0; i < n; i++)
        text_add_code_point(rt, title && i > 0 ? folded[i] : utf8proc_toupper(folded[i]));
}

static void add_lower(runtime *rt, int32_t c, bool after_cased, value rest)
{
    size_t at = 0;
    bool ends_word = c == CAPITAL_SIGMA && after_cased && !(rest.length && is_cased(unicode_next(rest, &at)));
    text_add_code_point(rt, ends_word ? FINAL_SIGMA : utf8proc_tolower(c));
    if (c == CAPITAL_I_WITH_DOT)
        text_add_code_point(rt, COMBINING_DOT_ABOVE);
}

value unicode_change_case(runtime *rt, value string, letter_case wanted)
{
    size_t start = text_begin(rt);
    bool after_cased = false;
    for (size_t at = 0; at < string.length;) {
        bool title = wanted == CASE_TITLE ? !after_cased : wanted == CASE_CAPITALIZE && at == 0;
        int32_t c = unicode_next(string, &at);
        if (title || wanted == CASE_UPPER)
            add_upper(rt, c, title);
        else
            add_lower(rt, c, after_cased, text_part(string, at, string.length));
        after_cased = is_cased(c);
    }
    value changed = text_end(rt, start);
    changed.markup = string.markup;
    return changed;
}

int64_t unicode_find(runtime *rt, value string, value part, size_t from)
{
    const char *found = memmem(string.text + from, string.length - from, part.text, part.length);
    size_t end = found ? (size_t)(found - string.text) + part.length : string.length;
    runtime_charge(rt, 1 + (end - from) / BYTES_PER_STEP);
    return found ? found - string.text : -1;
}

int64_t unicode_find_last(runtime *rt, value string, value part)
{
    for (int64_t at = (int64_t)string.length - part.length; at >= 0; at--) {
        runtime_charge(rt, 1 + part.length / BYTES_PER_STEP);
        if (memcmp(string.text + at, part.text, part.length) == 0)
            return at;
    }
    return -1;
}

value unicode_replace(runtime *rt, value string, value old, value replacement, int64_t limit)
{
    size_t start = text_begin(rt), copied = 0, from = 0;
    for (int64_t n = 0, at; n != limit && (at = unicode_find(rt, string, old, from)) >= 0; n++) {
        text_add(rt, text_part(string, copied, at));
        text_add(rt, replacement);
        from = copied = at + old.length;
        if (!old.length && from == string.length)
            break;
        if (!old.length)
            unicode_next(string, &from);
    }
    if (text_begin(rt) == start && copied == 0)
        return string;
    text_add(rt, text_part(string, copied, string.length));
    return text_end(rt, start);
}

static bool ends_line(int32_t c)
{
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

value unicode_split_lines(runtime *rt, value string, bool keep_ends)
{
    runtime_charge(rt, string.length / SCANNED_BYTES_PER_STEP);
    size_t start = items_begin(rt), from = 0;
    for (size_t at = 0; at < string.length;) {
        size_t end = at;
        int32_t c = unicode_next(string, &at);
        if (!ends_line(c))
            continue;
        at += c == '\r' && at < string.length && string.text[at] == '\n';
        items_add(rt, text_part(string, from, keep_ends ? at : end));
        from = at;
    }
    if (from < string.length)
        items_add(rt, text_part(string, from, string.length));
    return items_end(rt, start, VALUE_LIST);
}
