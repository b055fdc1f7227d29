/* Filters over collections. Where Jinja returns a generator, so do these: it is true even when empty, has no
 * length and can be read once. Its items are computed at once, however. */
#include "router/template/access.h"
#include "router/template/build.h"
#include "router/template/builtin.h"
#include "router/template/operators.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

enum { SELECT_REJECTS = 1, SELECT_BY_ATTRIBUTE = 2 };

static value self_as_list(const invocation *c)
{
    return value_list(c->rt, c->self);
}

/* `map` and `select` take anything false, None included, as empty. */
static value self_as_list_or_empty(const invocation *c)
{
    return value_truth(c->self) ? self_as_list(c) : (value){.kind = VALUE_LIST};
}

static value length(const invocation *c)
{
    value v = c->self;
    if (v.kind == VALUE_LOOP)
        return access_attribute(c->rt, v, value_literal("length"));
    if (!value_is_iterable(v) || v.kind == VALUE_GENERATOR)
        value_reject(c->rt, v, "counted");
    return value_int(v.kind == VALUE_STRING      ? (int64_t)unicode_length(c->rt, v)
                     : v.kind == VALUE_UNDEFINED ? 0
                                                 : v.length);
}

static value first(const invocation *c)
{
    if (c->self.kind == VALUE_STRING)
        return access_item(c->rt, value_bytes(c->self.text, c->self.length), value_int(0));
    value list = self_as_list(c);
    if (c->self.kind == VALUE_GENERATOR && list.length)
        *c->self.cell = access_slice(c->rt, list, value_int(1), NONE, NONE);
    return access_item(c->rt, list, value_int(0));
}

static value last(const invocation *c)
{
    if (c->self.kind == VALUE_GENERATOR)
        value_reject(c->rt, c->self, "read from its end");
    return access_item(c->rt, c->self.kind == VALUE_STRING ? c->self : self_as_list(c), value_int(-1));
}

static value reverse(const invocation *c)
{
    bool is_string = c->self.kind == VALUE_STRING;
    value reversed = access_slice(c->rt, is_string ? c->self : self_as_list(c), NONE, NONE, value_int(-1));
    return is_string || c->self.kind == VALUE_GENERATOR ? reversed : build_generator(c->rt, reversed);
}

static value self_as_pairs(const invocation *c)
{
    if (c->self.kind != VALUE_DICT)
        value_reject(c->rt, c->self, "read as a mapping");
    return value_pairs(c->rt, c->self);
}

static value items(const invocation *c)
{
    return build_generator(c->rt, c->self.kind == VALUE_UNDEFINED ? self_as_list(c) : self_as_pairs(c));
}

static value join(const invocation *c)
{
    value list = self_as_list(c), separator = print_to_string(c->rt, value_or(c->arg[0], value_literal("")));
    size_t start = text_begin(c->rt);
    for (size_t i = 0; i < list.length; i++) {
        if (i > 0)
            text_add(c->rt, separator);
        print_str(c->rt, access_path(c->rt, list.items[i], c->arg[1], ABSENT));
    }
    return text_end(c->rt, start);
}

static value keyword(const invocation *c, const char *name)
{
    const value *found = value_find(c->rt, c->rest.keywords, value_literal(name));
    return found ? *found : ABSENT;
}

static value map(const invocation *c)
{
    runtime *rt = c->rt;
    value list = self_as_list_or_empty(c), path = keyword(c, "attribute"), fallback = keyword(c, "default");
    bool by_path = c->arg[0].kind == VALUE_ABSENT && path.kind != VALUE_ABSENT;
    const builtin *filter = by_path || !list.length ? NULL : builtin_need_filter(rt, c->arg[0]);
    size_t start = items_begin(rt);
    for (size_t i = 0; i < list.length; i++)
        items_add(rt, filter ? builtin_call(rt, filter, list.items[i], c->rest)
                             : access_path(rt, list.items[i], path, fallback));
    return build_generator(rt, items_end(rt, start, VALUE_LIST));
}

static value select_items(const invocation *c)
{
    runtime *rt = c->rt;
    bool by_path = c->variant & SELECT_BY_ATTRIBUTE, wanted = !(c->variant & SELECT_REJECTS);
    value list = self_as_list_or_empty(c), path = by_path ? c->arg[0] : ABSENT, test_name = c->arg[by_path];
    const builtin *test =
        test_name.kind == VALUE_ABSENT || !list.length ? NULL : builtin_need_test(rt, test_name);
    size_t start = items_begin(rt);
    for (size_t i = 0; i < list.length; i++) {
        value subject = access_path(rt, list.items[i], path, ABSENT);
        if (value_truth(test ? builtin_call(rt, test, subject, c->rest) : subject) == wanted)
            items_add(rt, list.items[i]);
    }
    return build_generator(rt, items_end(rt, start, VALUE_LIST));
}

static value key_of(runtime *rt, value item, value case_sensitive, value path)
{
    value key = access_path(rt, item, path, ABSENT);
    return key.kind == VALUE_STRING && !value_truth(case_sensitive) ? unicode_change_case(rt, key, CASE_LOWER)
                                                                    : key;
}

/* A list with a key for each of the comma-separated paths. */
static value compound_key_of(runtime *rt, value item, value case_sensitive, value paths)
{
    size_t start = items_begin(rt);
    for (int64_t comma;
         paths.kind == VALUE_STRING && (comma = unicode_find(rt, paths, value_literal(","), 0)) >= 0;) {
        items_add(rt, key_of(rt, item, case_sensitive, text_part(paths, 0, comma)));
        paths = text_part(paths, comma + 1, paths.length);
    }
    items_add(rt, key_of(rt, item, case_sensitive, paths));
    return items_end(rt, start, VALUE_LIST);
}

static value sort(const invocation *c)
{
    value list = self_as_list(c);
    size_t start = items_begin(c->rt);
    for (size_t i = 0; i < list.length; i++)
        items_add(c->rt, compound_key_of(c->rt, list.items[i], c->arg[1], c->arg[2]));
    return value_sort(c->rt, list, items_end(c->rt, start, VALUE_LIST), value_truth(c->arg[0]));
}

static value sort_dict(const invocation *c)
{
    value pairs = self_as_pairs(c), by = value_or(c->arg[1], value_literal("key"));
    if (!value_is_text(by, "key") && !value_is_text(by, "value"))
        runtime_fail(c->rt, "'dictsort' sorts by 'key' or by 'value'");
    size_t start = items_begin(c->rt);
    for (size_t i = 0; i < pairs.length; i++)
        items_add(c->rt, key_of(c->rt, pairs.items[i], c->arg[0], value_int(value_is_text(by, "value"))));
    return value_sort(c->rt, pairs, items_end(c->rt, start, VALUE_LIST), value_truth(c->arg[2]));
}

static value unique(const invocation *c)
{
    runtime *rt = c->rt;
    value list = self_as_list(c);
    value seen = {.kind = VALUE_LIST, .items = runtime_alloc(rt, list.length * sizeof(value))};
    size_t start = items_begin(rt);
    for (size_t i = 0; i < list.length; i++) {
        value key = key_of(rt, list.items[i], c->arg[0], c->arg[1]);
        value_need_hashable(rt, key);
        if (value_truth(operator_apply(rt, OP_IN, key, seen)))
            continue;
        seen.items[seen.length++] = key;
        items_add(rt, list.items[i]);
    }
    return build_generator(rt, items_end(rt, start, VALUE_LIST));
}

static value extreme(const invocation *c)
{
    value list = self_as_list(c), best = value_undefined(ABSENT), best_key = ABSENT;
    for (size_t i = 0; i < list.length; i++) {
        value key = key_of(c->rt, list.items[i], c->arg[0], c->arg[1]);
        if (i == 0 || value_compare(c->rt, key, best_key) == (value_order)c->variant) {
            best = list.items[i];
            best_key = key;
        }
    }
    return best;
}

static value sum(const invocation *c)
{
    value list = self_as_list(c), total = value_or(c->arg[1], value_int(0));
    if (total.kind == VALUE_STRING)
        value_reject(c->rt, total, "summed");
    for (size_t i = 0; i < list.length; i++)
        total = operator_apply(c->rt, OP_ADD, total, access_path(c->rt, list.items[i], c->arg[0], ABSENT));
    return total;
}

const builtin builtin_sequence_filters[] = {
    {"count", .run = length},
    {"dictsort", sort_dict, .parameters = {"case_sensitive", "by", "reverse"}},
    {"first", .run = first},
    {"items", .run = items},
    {"join", join, .parameters = {"d", "attribute"}},
    {"last", .run = last},
    {"length", .run = length},
    {"list", .run = self_as_list},
    {"map", map, {"filter"}, .variadic = true},
    {"max", extreme, {"case_sensitive", "attribute"}, .variant = ORDER_GREATER},
    {"min", extreme, {"case_sensitive", "attribute"}, .variant = ORDER_LESS},
    {"reject", select_items, {"test"}, 0, SELECT_REJECTS, .variadic = true},
    {"rejectattr",
     select_items,
     {"attribute", "test"},
     1,
     SELECT_REJECTS | SELECT_BY_ATTRIBUTE,
     .variadic = true},
    {"reverse", .run = reverse},
    {"select", select_items, {"test"}, .variadic = true},
    {"selectattr", select_items, {"attribute", "test"}, 1, SELECT_BY_ATTRIBUTE, .variadic = true},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"sum", sum, .parameters = {"attribute", "start"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {0},
};
