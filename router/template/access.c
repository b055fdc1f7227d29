#include "router/template/access.h"

#include "base/macros.h"
#include "router/template/build.h"
#include "router/template/evaluator.h"
#include "router/template/unicode.h"

static bool is_indexable(value v)
{
    return v.kind == VALUE_STRING || v.kind == VALUE_RANGE || value_is_list_or_tuple(v);
}

static value find_attribute(runtime *rt, value object, value name)
{
    if (object.kind == VALUE_LOOP)
        return loop_attribute(rt, object, name);
    if (object.kind != VALUE_NAMESPACE)
        return builtin_method(rt, object, name);
    bool is_private = name.length && name.text[0] == '_';
    const value *found = is_private ? NULL : value_find(rt, *object.cell, name);
    return found ? *found : ABSENT;
}

static value find_character(runtime *rt, value string, int64_t index)
{
    size_t from = index >= 0 ? unicode_offset(rt, string, index) : string.length;
    for (; index < 0 && from > 0; index++) {
        runtime_charge(rt, 1);
        unicode_previous(string, &from);
    }
    if (index < 0 || from == string.length)
        return ABSENT;
    size_t to = from;
    unicode_next(string, &to);
    return text_part(string, from, to);
}

static value find_item(runtime *rt, value object, value key)
{
    if (object.kind == VALUE_DICT) {
        const value *found = value_find(rt, object, key);
        return found ? *found : ABSENT;
    }
    if (!is_indexable(object) || !value_is_integral(key))
        return ABSENT;
    if (object.kind == VALUE_STRING)
        return find_character(rt, object, key.integer);
    int64_t index = key.integer + (key.integer < 0 ? object.length : 0);
    return index >= 0 && index < object.length ? object.items[index] : ABSENT;
}

value access_attribute(runtime *rt, value object, value name)
{
    value_need_defined(rt, object);
    value found = find_attribute(rt, object, name);
    return found.kind != VALUE_ABSENT ? found : value_or(find_item(rt, object, name), value_undefined(name));
}

value access_item(runtime *rt, value object, value key)
{
    value_need_defined(rt, object);
    value found = find_item(rt, object, key);
    if (found.kind == VALUE_ABSENT && key.kind == VALUE_STRING)
        found = find_attribute(rt, object, key);
    return value_or(found, value_undefined(key));
}

static value path_key(value part)
{
    int64_t index = 0;
    for (size_t i = 0; i < part.length; i++) {
        if (part.text[i] < '0' || part.text[i] > '9' || index > MAX_ITEMS)
            return part;
        index = index * 10 + (part.text[i] - '0');
    }
    return part.length ? value_int(index) : part;
}

static value follow(runtime *rt, value object, value key, value fallback)
{
    value found = access_item(rt, object, key);
    return found.kind == VALUE_UNDEFINED && value_is_given(fallback) ? fallback : found;
}

value access_path(runtime *rt, value object, value path, value fallback)
{
    if (path.kind != VALUE_STRING)
        return value_is_given(path) ? follow(rt, object, path, fallback) : object;
    runtime_charge(rt, path.length / 2);
    for (size_t from = 0; from <= path.length;) {
        int64_t dot = unicode_find(rt, path, value_literal("."), from);
        size_t to = dot < 0 ? path.length : (size_t)dot;
        object = follow(rt, object, path_key(text_part(path, from, to)), fallback);
        from = to + 1;
    }
    return object;
}

static int64_t resolve_bound(runtime *rt, value bound, int64_t length, bool backwards, bool is_start)
{
    int64_t lowest = backwards ? -1 : 0, highest = length + lowest;
    if (!value_is_given(bound))
        return is_start == backwards ? highest : lowest;
    int64_t index = value_need_int(rt, bound);
    return index < 0 ? MAX(index + length, lowest) : MIN(index, highest);
}

static value slice_string(runtime *rt, value string, int64_t first, int64_t count, int64_t stride)
{
    size_t at = unicode_offset(rt, string, MAX(first, 0));
    if (stride == 1)
        return text_part(string, at, at + unicode_offset(rt, text_part(string, at, string.length), count));
    runtime_charge(rt, string.length / 2);
    size_t start = text_begin(rt);
    for (int64_t i = 0; i < count; i++) {
        for (int64_t moved = 0; i > 0 && moved != stride; moved += stride < 0 ? -1 : 1)
            (stride < 0 ? unicode_previous : unicode_next)(string, &at);
        text_add(rt, find_character(rt, text_part(string, at, string.length), 0));
    }
    value sliced = text_end(rt, start);
    sliced.markup = string.markup;
    return sliced;
}

value access_slice(runtime *rt, value object, value start, value stop, value step)
{
    if (!is_indexable(object))
        value_reject(rt, object, "sliced");
    int64_t stride = value_is_given(step) ? value_need_int(rt, step) : 1;
    if (stride == 0)
        runtime_fail(rt, "a slice's step is zero");
    int64_t length = object.kind == VALUE_STRING ? (int64_t)unicode_length(rt, object) : object.length;
    int64_t first = resolve_bound(rt, start, length, stride < 0, true);
    int64_t span = resolve_bound(rt, stop, length, stride < 0, false) - first;
    int64_t count = span != 0 && (span < 0) == (stride < 0) ? (span - (span < 0 ? -1 : 1)) / stride + 1 : 0;
    if (object.kind == VALUE_STRING)
        return slice_string(rt, object, first, count, stride);
    if (stride == 1)
        return (value){.kind = object.kind, .length = count, .items = object.items + first};
    size_t items = items_begin(rt);
    for (int64_t i = 0; i < count; i++)
        items_add(rt, object.items[first + i * stride]);
    return items_end(rt, items, object.kind);
}
