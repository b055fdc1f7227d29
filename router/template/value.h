/* Python's values, as a template sees them. They are passed by copy, and point into memory that the runtime,
 * the template or the request owns. Only namespaces, generators and loops change after they are made. */
#pragma once

#include <jansson.h>

#include "router/template/runtime.h"

typedef enum {
    VALUE_ABSENT, /* An argument that was not given, or a failed search. Templates never see it. */
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_UNDEFINED, /* `text` is the missing name. */
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_DICT_KEYS,
    VALUE_DICT_VALUES,
    VALUE_DICT_ITEMS,
    VALUE_DICT,      /* `items` holds `length` pairs, each a key and then its value. */
    VALUE_GENERATOR, /* `cell` is a list of the items that have not been taken. */
    VALUE_NAMESPACE, /* `cell` is a dict. */
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN, /* `cell` is the object of a method, or NULL. */
} value_kind;

typedef struct value {
    uint8_t kind;
    bool markup;     /* A string marked `safe`, which escapes whatever is added to it. */
    uint32_t length; /* Bytes of a string, items of a collection. */
    union {
        int64_t integer; /* Booleans too. */
        double real;
        const char *text; /* UTF-8 that may hold NUL, and need not end in one. */
        struct value *items, *cell;
        struct loop *loop;
        const struct macro *macro;
    };
    union {
        struct room *room; /* Free space around the result of a concatenation. */
        const struct builtin *builtin;
    };
} value;

#define ABSENT ((value){.kind = VALUE_ABSENT})
#define NONE ((value){.kind = VALUE_NONE})

/* The arguments for "%.*s". */
#define TEXT_OF(v) (int)(v).length, (v).text

static inline value value_bool(bool truth)
{
    return (value){.kind = VALUE_BOOL, .integer = truth};
}

static inline value value_int(int64_t integer)
{
    return (value){.kind = VALUE_INT, .integer = integer};
}

static inline value value_float(double real)
{
    return (value){.kind = VALUE_FLOAT, .real = real};
}

/* Borrows the bytes. */
static inline value value_bytes(const char *text, size_t length)
{
    return (value){.kind = VALUE_STRING, .length = length, .text = text};
}

static inline value value_literal(const char *text)
{
    return value_bytes(text, strlen(text));
}

static inline value value_undefined(value name)
{
    value undefined = name.kind == VALUE_STRING ? name : value_literal("");
    undefined.kind = VALUE_UNDEFINED;
    return undefined;
}

static inline bool value_is_integral(value v)
{
    return v.kind == VALUE_BOOL || v.kind == VALUE_INT;
}

static inline bool value_is_number(value v)
{
    return value_is_integral(v) || v.kind == VALUE_FLOAT;
}

static inline bool value_is_list_or_tuple(value v)
{
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

/* Whether `items` holds `length` items. */
static inline bool value_is_array(value v)
{
    return v.kind >= VALUE_LIST && v.kind <= VALUE_DICT_ITEMS;
}

/* Whether an optional argument is something other than None. */
static inline bool value_is_given(value v)
{
    return v.kind > VALUE_NONE;
}

static inline value value_or(value argument, value fallback)
{
    return argument.kind == VALUE_ABSENT ? fallback : argument;
}

static inline bool value_is_text(value v, const char *text)
{
    return v.kind == VALUE_STRING && v.length == strlen(text) && memcmp(v.text, text, v.length) == 0;
}

/* Borrows the strings of `json`. */
value value_from_json(runtime *rt, const json_t *json);

const char *value_type_name(value v);
bool value_truth(value v);

/* These fail on a value of another type. */
void value_need_defined(runtime *rt, value v);
void value_need_hashable(runtime *rt, value v);
value value_need_string(runtime *rt, value v);
int64_t value_need_int(runtime *rt, value v);
double value_need_number(runtime *rt, value v);

/* Says that `v` cannot be `action` ("sliced", "called"), or that it is undefined. */
__attribute__((noreturn)) void value_reject(runtime *rt, value v, const char *action);

bool value_equal(runtime *rt, value a, value b);

typedef enum { ORDER_LESS, ORDER_EQUAL, ORDER_GREATER, ORDER_NONE /* NaN */ } value_order;
value_order value_compare(runtime *rt, value a, value b);

/* The value stored under `key`, or NULL. */
value *value_find(runtime *rt, value dict, value key);

bool value_is_iterable(value v);

/* What iterating over `v` yields, as a list. This uses a generator up. */
value value_list(runtime *rt, value v);

/* A dict's (key, value) tuples, as a list. */
value value_pairs(runtime *rt, value dict);

/* A new list of `items` in the stable order of their `keys`. */
value value_sort(runtime *rt, value items, value keys, bool reverse);
