#include "router/template/value.h"

#include "base/macros.h"
#include "router/template/build.h"
#include "router/template/unicode.h"

static value borrow_json_text(runtime *rt, const char *text, size_t length)
{
    text_check_length(rt, length);
    return value_bytes(text, length);
}

static value from_json_collection(runtime *rt, json_t *json)
{
    runtime_enter(rt);
    size_t start = items_begin(rt);
    for (size_t i = 0; i < json_array_size(json); i++)
        items_add(rt, value_from_json(rt, json_array_get(json, i)));
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        items_add(rt, borrow_json_text(rt, json_object_iter_key(at), json_object_iter_key_len(at)));
        items_add(rt, value_from_json(rt, json_object_iter_value(at)));
    }
    runtime_leave(rt);
    return items_end(rt, start, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
}

value value_from_json(runtime *rt, const json_t *json)
{
    switch (json_typeof(json)) {
    case JSON_OBJECT:
    case JSON_ARRAY:
        return from_json_collection(rt, (json_t *)json);
    case JSON_STRING:
        return borrow_json_text(rt, json_string_value(json), json_string_length(json));
    case JSON_INTEGER:
        return value_int(json_integer_value(json));
    case JSON_REAL:
        return value_float(json_real_value(json));
    case JSON_NULL:
        return NONE;
    default:
        return value_bool(json_is_true(json));
    }
}

const char *value_type_name(value v)
{
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_NONE] = "None",
        [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",
        [VALUE_FLOAT] = "float",
        [VALUE_UNDEFINED] = "Undefined",
        [VALUE_STRING] = "str",
        [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",
        [VALUE_RANGE] = "range",
        [VALUE_DICT_KEYS] = "dict_keys",
        [VALUE_DICT_VALUES] = "dict_values",
        [VALUE_DICT_ITEMS] = "dict_items",
        [VALUE_DICT] = "dict",
        [VALUE_GENERATOR] = "generator",
        [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "LoopContext",
        [VALUE_MACRO] = "Macro",
        [VALUE_BUILTIN] = "function",
    };
    return names[v.kind];
}

bool value_truth(value v)
{
    if (value_is_integral(v))
        return v.integer != 0;
    if (v.kind == VALUE_FLOAT)
        return v.real != 0;
    if (v.kind <= VALUE_UNDEFINED)
        return false;
    return v.kind > VALUE_DICT || v.length > 0;
}

void value_need_defined(runtime *rt, value v)
{
    if (v.kind == VALUE_UNDEFINED && v.length)
        runtime_fail(rt, "'%.*s' is undefined", TEXT_OF(v));
    if (v.kind == VALUE_UNDEFINED)
        runtime_fail(rt, "a value is undefined");
}

void value_reject(runtime *rt, value v, const char *action)
{
    value_need_defined(rt, v);
    runtime_fail(rt, "a value of type %s cannot be %s", value_type_name(v), action);
}

void value_need_hashable(runtime *rt, value v)
{
    if (v.kind == VALUE_LIST || v.kind == VALUE_DICT || v.kind == VALUE_DICT_KEYS ||
        v.kind == VALUE_DICT_ITEMS)
        value_reject(rt, v, "used as a key");
    runtime_enter(rt);
    for (size_t i = 0; v.kind == VALUE_TUPLE && i < v.length; i++)
        value_need_hashable(rt, v.items[i]);
    runtime_leave(rt);
}

value value_need_string(runtime *rt, value v)
{
    if (v.kind != VALUE_STRING)
        value_reject(rt, v, "used as a string");
    return v;
}

int64_t value_need_int(runtime *rt, value v)
{
    if (!value_is_integral(v))
        value_reject(rt, v, "used as an integer");
    return v.integer;
}

double value_need_number(runtime *rt, value v)
{
    if (!value_is_number(v))
        value_reject(rt, v, "used as a number");
    return v.kind == VALUE_FLOAT ? v.real : (double)v.integer;
}

static value_order compare_numbers(value a, value b)
{
    /* A long double holds every 64-bit integer exactly. */
    long double x = a.kind == VALUE_FLOAT ? a.real : (long double)a.integer;
    long double y = b.kind == VALUE_FLOAT ? b.real : (long double)b.integer;
    return x < y ? ORDER_LESS : x > y ? ORDER_GREATER : x == y ? ORDER_EQUAL : ORDER_NONE;
}

static value_order compare_strings(runtime *rt, value a, value b)
{
    size_t shared = MIN(a.length, b.length);
    runtime_charge(rt, 1 + shared / BYTES_PER_STEP);
    int order = memcmp(a.text, b.text, shared);
    return order ? (order < 0 ? ORDER_LESS : ORDER_GREATER)
                 : compare_numbers(value_int(a.length), value_int(b.length));
}

static size_t count_equal_items(runtime *rt, value a, value b)
{
    size_t n = 0;
    runtime_enter(rt);
    while (n < a.length && n < b.length && value_equal(rt, a.items[n], b.items[n]))
        n++;
    runtime_leave(rt);
    return n;
}

static bool dicts_equal(runtime *rt, value a, value b)
{
    bool equal = true;
    runtime_enter(rt);
    for (size_t i = 0; equal && i < a.length; i++) {
        const value *other = value_find(rt, b, a.items[2 * i]);
        equal = other && value_equal(rt, a.items[2 * i + 1], *other);
    }
    runtime_leave(rt);
    return equal;
}

bool value_equal(runtime *rt, value a, value b)
{
    runtime_charge(rt, 1);
    if (value_is_number(a) && value_is_number(b))
        return compare_numbers(a, b) == ORDER_EQUAL;
    if (a.kind != b.kind)
        return false;
    if (a.kind <= VALUE_UNDEFINED)
        return true;
    if (a.length != b.length)
        return false;
    if (a.kind == VALUE_STRING)
        return compare_strings(rt, a, b) == ORDER_EQUAL;
    if (a.kind > VALUE_DICT)
        return a.cell == b.cell && a.builtin == b.builtin;
    if (a.items == b.items)
        return true;
    return a.kind == VALUE_DICT ? dicts_equal(rt, a, b) : count_equal_items(rt, a, b) == a.length;
}

value_order value_compare(runtime *rt, value a, value b)
{
    runtime_charge(rt, 1);
    if (value_is_number(a) && value_is_number(b))
        return compare_numbers(a, b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING)
        return compare_strings(rt, a, b);
    if (a.kind != b.kind || !value_is_list_or_tuple(a)) {
        value_need_defined(rt, a);
        value_need_defined(rt, b);
        runtime_fail(rt, "cannot order %s and %s", value_type_name(a), value_type_name(b));
    }
    size_t n = count_equal_items(rt, a, b);
    if (n == a.length || n == b.length)
        return compare_numbers(value_int(a.length), value_int(b.length));
    runtime_enter(rt);
    value_order order = value_compare(rt, a.items[n], b.items[n]);
    runtime_leave(rt);
    return order;
}

value *value_find(runtime *rt, value dict, value key)
{
    for (size_t i = 0; i < dict.length; i++)
        if (value_equal(rt, dict.items[2 * i], key))
            return &dict.items[2 * i + 1];
    return NULL;
}

bool value_is_iterable(value v)
{
    return v.kind >= VALUE_UNDEFINED && v.kind <= VALUE_GENERATOR;
}

value value_list(runtime *rt, value v)
{
    if (!value_is_iterable(v))
        value_reject(rt, v, "iterated over");
    if (value_is_array(v)) {
        v.kind = VALUE_LIST;
        return v;
    }
    if (v.kind == VALUE_GENERATOR) {
        value rest = *v.cell;
        v.cell->length = 0;
        return rest;
    }
    size_t start = items_begin(rt);
    for (size_t i = 0; v.kind == VALUE_DICT && i < v.length; i++)
        items_add(rt, v.items[2 * i]);
    for (size_t at = 0; v.kind == VALUE_STRING && at < v.length;) {
        size_t from = at;
        unicode_next(v, &at);
        items_add(rt, value_bytes(v.text + from, at - from));
    }
    return items_end(rt, start, VALUE_LIST);
}

value value_pairs(runtime *rt, value dict)
{
    size_t start = items_begin(rt);
    for (size_t i = 0; i < dict.length; i++)
        items_add(rt, (value){.kind = VALUE_TUPLE, .length = 2, .items = dict.items + 2 * i});
    return items_end(rt, start, VALUE_LIST);
}

/* qsort is not stable, and must not be left by a jump. */
static void merge_sort(runtime *rt, const value *keys, value_order later, uint32_t *order, uint32_t *spare,
                       size_t n)
{
    if (n < 2)
        return;
    size_t half = n / 2, left = 0, right = half;
    merge_sort(rt, keys, later, order, spare, half);
    merge_sort(rt, keys, later, order + half, spare, n - half);
    for (size_t i = 0; i < n; i++) {
        bool take_right =
            left == half || (right < n && value_compare(rt, keys[order[left]], keys[order[right]]) == later);
        spare[i] = order[take_right ? right++ : left++];
    }
    memcpy(order, spare, n * sizeof *order);
}

value value_sort(runtime *rt, value items, value keys, bool reverse)
{
    size_t n = items.length;
    uint32_t *order = runtime_alloc(rt, 2 * n * sizeof *order);
    for (size_t i = 0; i < n; i++)
        order[i] = i;
    merge_sort(rt, keys.items, reverse ? ORDER_LESS : ORDER_GREATER, order, order + n, n);
    size_t start = items_begin(rt);
    for (size_t i = 0; i < n; i++)
        items_add(rt, items.items[order[i]]);
    return items_end(rt, start, VALUE_LIST);
}
