/* Methods of strings, lists and dicts. */
#include "router/template/access.h"
#include "router/template/build.h"
#include "router/template/builtin.h"
#include "router/template/format.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

enum { FROM_RIGHT = 1, MUST_FIND = 2 };
enum { CLASS_SPACE = 1, CLASS_LETTER = 2, CLASS_DIGIT = 4 };

static value strip(const invocation *c)
{
    return unicode_strip(c->rt, c->self, c->arg[0], c->variant);
}

static value change_case(const invocation *c)
{
    return unicode_change_case(c->rt, c->self, c->variant);
}

static value has_case(const invocation *c)
{
    return value_bool(unicode_has_only_case(c->rt, c->self, c->variant));
}

static value has_class(const invocation *c)
{
    for (size_t at = 0; at < c->self.length;) {
        runtime_charge(c->rt, 1);
        int32_t next = unicode_next(c->self, &at);
        int class = unicode_is_space(next)    ? CLASS_SPACE
                    : unicode_is_letter(next) ? CLASS_LETTER
                    : unicode_is_digit(next)  ? CLASS_DIGIT
                                              : 0;
        if (!(class & c->variant))
            return value_bool(false);
    }
    return value_bool(c->self.length > 0);
}

/* The part that a search's `start` and `end` select, or ABSENT if `start` lies beyond it. */
static value searched_part(const invocation *c, int64_t *n_skipped)
{
    *n_skipped = 0;
    if (!value_is_given(c->arg[1]) && !value_is_given(c->arg[2]))
        return c->self;
    int64_t start = value_is_given(c->arg[1]) ? value_need_int(c->rt, c->arg[1]) : 0;
    *n_skipped = start >= 0
                     ? start
                     : (int64_t)unicode_length(c->rt, access_slice(c->rt, c->self, NONE, c->arg[1], NONE));
    value head = access_slice(c->rt, c->self, NONE, c->arg[2], NONE);
    if (*n_skipped > (int64_t)unicode_length(c->rt, head))
        return ABSENT;
    return access_slice(c->rt, head, value_int(*n_skipped), NONE, NONE);
}

static bool has_affix(runtime *rt, value string, value affix, bool at_end)
{
    value_need_string(rt, affix);
    if (string.kind == VALUE_ABSENT || affix.length > string.length)
        return false;
    size_t from = at_end ? string.length - affix.length : 0;
    return value_equal(rt, text_part(string, from, from + affix.length), affix);
}

static value starts_or_ends_with(const invocation *c)
{
    int64_t n_skipped;
    value part = searched_part(c, &n_skipped), affixes = c->arg[0];
    if (affixes.kind != VALUE_TUPLE)
        return value_bool(has_affix(c->rt, part, affixes, c->variant));
    for (size_t i = 0; i < affixes.length; i++)
        if (has_affix(c->rt, part, affixes.items[i], c->variant))
            return value_bool(true);
    return value_bool(false);
}

static value remove_affix(const invocation *c)
{
    size_t removed = has_affix(c->rt, c->self, c->arg[0], c->variant) ? c->arg[0].length : 0;
    return c->variant ? text_part(c->self, 0, c->self.length - removed)
                      : text_part(c->self, removed, c->self.length);
}

static int64_t find_from_side(const invocation *c, value string, value wanted)
{
    value_need_string(c->rt, wanted);
    if (string.kind == VALUE_ABSENT)
        return -1;
    return c->variant & FROM_RIGHT ? unicode_find_last(c->rt, string, wanted)
                                   : unicode_find(c->rt, string, wanted, 0);
}

static value find(const invocation *c)
{
    int64_t n_skipped;
    value part = searched_part(c, &n_skipped);
    int64_t at = find_from_side(c, part, c->arg[0]);
    if (at < 0 && (c->variant & MUST_FIND))
        runtime_fail(c->rt, "the substring was not found");
    return value_int(at < 0 ? -1 : n_skipped + (int64_t)unicode_length(c->rt, text_part(part, 0, at)));
}

static value count_substrings(const invocation *c)
{
    int64_t n_skipped, count = 0;
    value part = searched_part(c, &n_skipped), wanted = value_need_string(c->rt, c->arg[0]);
    if (part.kind == VALUE_ABSENT)
        return value_int(0);
    if (!wanted.length)
        return value_int((int64_t)unicode_length(c->rt, part) + 1);
    for (int64_t at = 0; (at = unicode_find(c->rt, part, wanted, at)) >= 0; at += wanted.length)
        count++;
    return value_int(count);
}

/* Cuts the piece up to the nearest separator off `*rest`, or returns ABSENT if there is no separator. */
static value cut_at_separator(const invocation *c, value *rest, value separator)
{
    int64_t at = find_from_side(c, *rest, separator);
    if (at < 0)
        return ABSENT;
    value before = text_part(*rest, 0, at), after = text_part(*rest, at + separator.length, rest->length);
    *rest = c->variant & FROM_RIGHT ? before : after;
    return c->variant & FROM_RIGHT ? after : before;
}

static value need_separator(const invocation *c)
{
    if (!value_need_string(c->rt, c->arg[0]).length)
        runtime_fail(c->rt, "a separator is empty");
    return c->arg[0];
}

/* Cuts the nearest word, and the white space after it, off `*rest`. */
static value cut_word(const invocation *c, value *rest)
{
    bool backwards = c->variant & FROM_RIGHT;
    size_t edge = backwards ? rest->length : 0, end = backwards ? 0 : rest->length;
    for (size_t at = edge;
         at != end && !unicode_is_space((backwards ? unicode_previous : unicode_next)(*rest, &at));)
        edge = at;
    value before = text_part(*rest, 0, edge), after = text_part(*rest, edge, rest->length);
    value word = backwards ? after : before;
    runtime_charge(c->rt, word.length / 2);
    *rest = unicode_strip(c->rt, backwards ? before : after, ABSENT, backwards ? SIDE_RIGHT : SIDE_LEFT);
    return word.length ? word : ABSENT;
}

static value in_reading_order(const invocation *c, value pieces)
{
    return c->variant & FROM_RIGHT ? access_slice(c->rt, pieces, NONE, NONE, value_int(-1)) : pieces;
}

static value split(const invocation *c)
{
    runtime *rt = c->rt;
    int64_t limit = value_need_int(rt, value_or(c->arg[1], value_int(-1)));
    bool by_words = !value_is_given(c->arg[0]);
    value separator = by_words ? ABSENT : need_separator(c);
    value rest = by_words ? unicode_strip(rt, c->self, ABSENT, c->variant ? SIDE_RIGHT : SIDE_LEFT) : c->self;
    size_t start = items_begin(rt);
    for (int64_t n = 0; n != limit; n++) {
        value piece = by_words ? cut_word(c, &rest) : cut_at_separator(c, &rest, separator);
        if (piece.kind == VALUE_ABSENT)
            break;
        items_add(rt, piece);
    }
    if (!by_words || rest.length)
        items_add(rt, rest);
    return in_reading_order(c, items_end(rt, start, VALUE_LIST));
}

static value partition(const invocation *c)
{
    value rest = c->self, piece = cut_at_separator(c, &rest, need_separator(c));
    bool found = piece.kind != VALUE_ABSENT;
    size_t start = items_begin(c->rt);
    items_add(c->rt, found ? piece : rest);
    items_add(c->rt, found ? c->arg[0] : value_literal(""));
    items_add(c->rt, found ? rest : value_literal(""));
    return in_reading_order(c, items_end(c->rt, start, VALUE_TUPLE));
}

static value split_lines(const invocation *c)
{
    return unicode_split_lines(c->rt, c->self, value_truth(c->arg[0]));
}

/* Markup escapes the strings that its methods insert. */
static value inserted(const invocation *c, value string)
{
    return c->self.markup ? print_to_markup(c->rt, string) : value_need_string(c->rt, string);
}

static value replace(const invocation *c)
{
    value replaced =
        unicode_replace(c->rt, c->self, value_need_string(c->rt, c->arg[0]), inserted(c, c->arg[1]),
                        value_need_int(c->rt, value_or(c->arg[2], value_int(-1))));
    replaced.markup = c->self.markup;
    return replaced;
}

static value join(const invocation *c)
{
    value list = value_list(c->rt, c->arg[0]);
    size_t start = text_begin(c->rt);
    for (size_t i = 0; i < list.length; i++) {
        text_add_repeated(c->rt, c->self, i > 0);
        text_add(c->rt, inserted(c, list.items[i]));
    }
    value joined = text_end(c->rt, start);
    joined.markup = c->self.markup;
    return joined;
}

static value format(const invocation *c)
{
    return format_braces(c->rt, c->self, c->rest.positional, c->rest.keywords);
}

const builtin builtin_string_methods[] = {
    {"capitalize", change_case, .variant = CASE_CAPITALIZE},
    {"count", count_substrings, {"sub", "start", "end"}, .n_required = 1},
    {"endswith", starts_or_ends_with, {"suffix", "start", "end"}, 1, .variant = FROM_RIGHT},
    {"find", find, {"sub", "start", "end"}, .n_required = 1},
    {"format", format, .variadic = true},
    {"index", find, {"sub", "start", "end"}, 1, .variant = MUST_FIND},
    {"isalnum", has_class, .variant = CLASS_LETTER | CLASS_DIGIT},
    {"isalpha", has_class, .variant = CLASS_LETTER},
    {"isdigit", has_class, .variant = CLASS_DIGIT},
    {"islower", has_case, .variant = false},
    {"isspace", has_class, .variant = CLASS_SPACE},
    {"isupper", has_case, .variant = true},
    {"join", join, {"iterable"}, .n_required = 1},
    {"lower", change_case, .variant = CASE_LOWER},
    {"lstrip", strip, {"chars"}, .variant = SIDE_LEFT},
    {"partition", partition, {"sep"}, .n_required = 1},
    {"removeprefix", remove_affix, {"prefix"}, .n_required = 1},
    {"removesuffix", remove_affix, {"suffix"}, 1, .variant = FROM_RIGHT},
    {"replace", replace, {"old", "new", "count"}, .n_required = 2},
    {"rfind", find, {"sub", "start", "end"}, 1, .variant = FROM_RIGHT},
    {"rindex", find, {"sub", "start", "end"}, 1, .variant = FROM_RIGHT | MUST_FIND},
    {"rpartition", partition, {"sep"}, 1, .variant = FROM_RIGHT},
    {"rsplit", split, {"sep", "maxsplit"}, .variant = FROM_RIGHT},
    {"rstrip", strip, {"chars"}, .variant = SIDE_RIGHT},
    {"split", split, .parameters = {"sep", "maxsplit"}},
    {"splitlines", split_lines, .parameters = {"keepends"}},
    {"startswith", starts_or_ends_with, {"prefix", "start", "end"}, .n_required = 1},
    {"strip", strip, {"chars"}, .variant = SIDE_BOTH},
    {"title", change_case, .variant = CASE_TITLE},
    {"upper", change_case, .variant = CASE_UPPER},
    {0},
};

static value copy(const invocation *c)
{
    return c->self;
}

static value count_items(const invocation *c)
{
    int64_t count = 0;
    for (size_t i = 0; i < c->self.length; i++)
        count += value_equal(c->rt, c->self.items[i], c->arg[0]);
    return value_int(count);
}

static value index_of_item(const invocation *c)
{
    for (uint32_t i = 0; i < c->self.length; i++)
        if (value_equal(c->rt, c->self.items[i], c->arg[0]))
            return value_int(i);
    runtime_fail(c->rt, "the item was not found");
}

const builtin builtin_sequence_methods[] = {
    {"copy", .run = copy},
    {"count", count_items, {"value"}, .n_required = 1},
    {"index", index_of_item, {"value"}, .n_required = 1},
    {0},
};

static value get(const invocation *c)
{
    value_need_hashable(c->rt, c->arg[0]);
    const value *found = value_find(c->rt, c->self, c->arg[0]);
    return found ? *found : value_or(c->arg[1], NONE);
}

static value view(const invocation *c)
{
    value list = value_pairs(c->rt, c->self);
    for (size_t i = 0; c->variant != VALUE_DICT_ITEMS && i < list.length; i++)
        list.items[i] = list.items[i].items[c->variant == VALUE_DICT_VALUES];
    list.kind = c->variant;
    return list;
}

const builtin builtin_dict_methods[] = {
    {"copy", .run = copy},
    {"get", get, {"key", "default"}, .n_required = 1},
    {"items", view, .variant = VALUE_DICT_ITEMS},
    {"keys", view, .variant = VALUE_DICT_KEYS},
    {"values", view, .variant = VALUE_DICT_VALUES},
    /* The sandbox makes these undefined, and they still hide keys of the same name. */
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
