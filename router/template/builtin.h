/* Filters, tests, methods and global functions: their tables, and how arguments reach them. */
#pragma once

#include "router/template/value.h"

enum { MAX_PARAMETERS = 4 };

typedef struct {
    value positional; /* A tuple. */
    value keywords;   /* A dict. */
} arguments;

typedef struct {
    runtime *rt;
    value self;                /* What is filtered or tested, or whose method this is. */
    value arg[MAX_PARAMETERS]; /* By parameter; ABSENT where not given. */
    arguments rest;            /* What a variadic builtin's parameters did not take. */
    int variant;
} invocation;

typedef struct builtin {
    const char *name;
    value (*run)(const invocation *c);
    const char *parameters[MAX_PARAMETERS];
    int n_required;
    int variant; /* Tells apart the builtins that share a function. */
    bool variadic;
} builtin;

/* Each ends in a zeroed entry. */
extern const builtin builtin_scalar_filters[], builtin_sequence_filters[], builtin_tests[],
    builtin_functions[], builtin_string_methods[], builtin_sequence_methods[], builtin_dict_methods[];

/* NULL if there is none of that name. */
const builtin *builtin_find(const builtin *table, value name);
const builtin *builtin_find_filter(value name);

const builtin *builtin_need_filter(runtime *rt, value name);
const builtin *builtin_need_test(runtime *rt, value name);

/* Callable values, or ABSENT. */
value builtin_global(value name);
value builtin_method(runtime *rt, value object, value name);
value builtin_bind(runtime *rt, const builtin *method, value object);

value builtin_call(runtime *rt, const builtin *b, value self, arguments given);
