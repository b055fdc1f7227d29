/* The one place where strings and sequences are made. Each is built on a stack in the runtime, between a
 * `_begin` and an `_end`, which nest. The template's output is the outermost string. */
#pragma once

#include "router/template/value.h"

static inline size_t text_begin(const runtime *rt)
{
    return rt->text.length;
}

void text_add(runtime *rt, value string);
void text_add_literal(runtime *rt, const char *text);
void text_add_code_point(runtime *rt, int32_t code_point);
void text_add_repeated(runtime *rt, value string, int64_t times);

/* For numbers and escapes. */
__attribute__((format(printf, 2, 3))) void text_add_format(runtime *rt, const char *format, ...);

value text_end(runtime *rt, size_t start);
void text_check_length(runtime *rt, size_t length);

/* The bytes [from, to) of a string, without a copy. */
value text_part(value string, size_t from, size_t to);

/* A copy that ends in NUL, for the C library. */
const char *text_terminated(runtime *rt, value string);

static inline size_t items_begin(const runtime *rt)
{
    return rt->items.count;
}

void items_add(runtime *rt, value item);

/* Adds a pair to the dict that began at `start`, or replaces the value of an equal key. */
void items_put(runtime *rt, size_t start, value key, value item);

/* `kind` is an array's or a dict's. */
value items_end(runtime *rt, size_t start, value_kind kind);

/* A copy of `v` in the runtime's memory. */
value *build_cell(runtime *rt, value v);

static inline value build_generator(runtime *rt, value list)
{
    return (value){.kind = VALUE_GENERATOR, .cell = build_cell(rt, list)};
}

/* `a + b` for two strings, lists or tuples. Adding to either end of a result, over and over, takes linear
 * time and memory. */
value build_concatenation(runtime *rt, value a, value b);
