#include "router/template/build.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

/* A block [base, limit), of which values use [first, last). Used bytes never change, so a value that touches
 * the free space can be extended into it without disturbing the values that share its bytes. */
typedef struct room {
    char *base, *first, *last, *limit;
} room;

void text_check_length(runtime *rt, size_t length)
{
    if (length > MAX_TEXT_BYTES)
        runtime_fail(rt, "the text is longer than %d MiB", MAX_TEXT_BYTES >> 20);
}

static void check_item_count(runtime *rt, size_t count)
{
    if (count > MAX_ITEMS)
        runtime_fail(rt, "a collection has more than %d items", MAX_ITEMS);
}

void text_add(runtime *rt, value string)
{
    text_check_length(rt, rt->text.length + string.length);
    runtime_charge(rt, 1 + string.length / BYTES_PER_STEP);
    buf_append(&rt->text, string.text, string.length);
}

void text_add_literal(runtime *rt, const char *text)
{
    text_add(rt, value_literal(text));
}

void text_add_code_point(runtime *rt, int32_t code_point)
{
    if (!utf8proc_codepoint_valid(code_point))
        runtime_fail(rt, "U+%04X is not a character", (unsigned)code_point);
    char bytes[UTF8_MAX_BYTES];
    text_add(rt, value_bytes(bytes, utf8_encode(code_point, bytes)));
}

void text_add_repeated(runtime *rt, value string, int64_t times)
{
    if (string.length && times > 0)
        text_check_length(rt, times > MAX_TEXT_BYTES ? (size_t)times : (size_t)times * string.length);
    for (int64_t i = 0; string.length && i < times; i++)
        text_add(rt, string);
}

void text_add_format(runtime *rt, const char *format, ...)
{
    char text[512];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (length < 0 || (size_t)length >= sizeof text)
        runtime_fail(rt, "a formatted number is too long");
    text_add(rt, value_bytes(text, length));
}

value text_end(runtime *rt, size_t start)
{
    size_t length = rt->text.length - start;
    char *copy = memcpy(runtime_alloc(rt, length), buf_text(&rt->text) + start, length);
    buf_truncate(&rt->text, start);
    return value_bytes(copy, length);
}

value text_part(value string, size_t from, size_t to)
{
    string.text += from;
    string.length = to - from;
    return string;
}

const char *text_terminated(runtime *rt, value string)
{
    size_t start = text_begin(rt);
    text_add(rt, string);
    text_add_code_point(rt, 0);
    return text_end(rt, start).text;
}

void items_add(runtime *rt, value item)
{
    check_item_count(rt, rt->items.count + 1);
    runtime_charge(rt, 1);
    vec_push(&rt->items, item);
}

void items_put(runtime *rt, size_t start, value key, value item)
{
    value_need_hashable(rt, key);
    for (size_t i = start; i < rt->items.count; i += 2) {
        if (value_equal(rt, rt->items.items[i], key)) {
            rt->items.items[i + 1] = item;
            return;
        }
    }
    items_add(rt, key);
    items_add(rt, item);
}

value items_end(runtime *rt, size_t start, value_kind kind)
{
    size_t count = rt->items.count - start;
    value *items = runtime_alloc(rt, count * sizeof *items);
    if (count)
        memcpy(items, rt->items.items + start, count * sizeof *items);
    rt->items.count = start;
    return (value){.kind = kind, .length = kind == VALUE_DICT ? count / 2 : count, .items = items};
}

value *build_cell(runtime *rt, value v)
{
    return memcpy(runtime_alloc(rt, sizeof v), &v, sizeof v);
}

static room *room_create(runtime *rt, size_t size, size_t margin)
{
    char *base = runtime_alloc(rt, size + 2 * margin);
    return RUNTIME_NEW(rt, room, base, base + margin, base + margin, base + size + 2 * margin);
}

static void room_append(runtime *rt, room *r, const char *data, size_t size)
{
    runtime_charge(rt, size / BYTES_PER_STEP);
    memcpy(r->last, data, size);
    r->last += size;
}

value build_concatenation(runtime *rt, value a, value b)
{
    if (!a.length || !b.length)
        return a.length ? a : b;
    size_t length = (size_t)a.length + b.length, unit = a.kind == VALUE_STRING ? 1 : sizeof(value);
    size_t a_size = a.length * unit, b_size = b.length * unit;
    if (a.kind == VALUE_STRING)
        text_check_length(rt, length);
    else
        check_item_count(rt, length);

    value sum = {.kind = a.kind, .length = length};
    if (a.room && a.text + a_size == a.room->last && b_size <= (size_t)(a.room->limit - a.room->last)) {
        sum.room = a.room;
        sum.text = a.text;
        room_append(rt, sum.room, b.text, b_size);
    } else if (b.room && b.text == b.room->first && a_size <= (size_t)(b.room->first - b.room->base)) {
        runtime_charge(rt, a_size / BYTES_PER_STEP);
        sum.room = b.room;
        sum.text = memcpy(sum.room->first -= a_size, a.text, a_size);
    } else {
        /* Most sums are never added to, so only a sum of a sum is given a margin. */
        sum.room = room_create(rt, length * unit, a.room || b.room ? length / 2 * unit : 0);
        sum.text = sum.room->first;
        room_append(rt, sum.room, a.text, a_size);
        room_append(rt, sum.room, b.text, b_size);
    }
    return sum;
}
