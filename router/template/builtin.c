#include "router/template/builtin.h"

#include "router/template/build.h"

enum { STEPS_PER_SEARCH = 4 };

const builtin *builtin_find(const builtin *table, value name)
{
    for (; name.kind == VALUE_STRING && name.length && table->name; table++)
        if (table->name[0] == name.text[0] && value_is_text(name, table->name))
            return table;
    return NULL;
}

const builtin *builtin_find_filter(value name)
{
    const builtin *filter = builtin_find(builtin_scalar_filters, name);
    return filter ? filter : builtin_find(builtin_sequence_filters, name);
}

static const builtin *need(runtime *rt, const builtin *found, const char *kind, value name)
{
    runtime_charge(rt, STEPS_PER_SEARCH);
    value_need_string(rt, name);
    if (!found)
        runtime_fail(rt, "the %s '%.*s' is not supported", kind, TEXT_OF(name));
    return found;
}

const builtin *builtin_need_filter(runtime *rt, value name)
{
    return need(rt, builtin_find_filter(name), "filter", name);
}

const builtin *builtin_need_test(runtime *rt, value name)
{
    return need(rt, builtin_find(builtin_tests, name), "test", name);
}

value builtin_global(value name)
{
    const builtin *function = builtin_find(builtin_functions, name);
    return function ? (value){.kind = VALUE_BUILTIN, .builtin = function} : ABSENT;
}

value builtin_bind(runtime *rt, const builtin *method, value object)
{
    if (!method)
        return ABSENT;
    if (!method->run)
        return value_undefined(value_literal(method->name));
    return (value){.kind = VALUE_BUILTIN, .cell = build_cell(rt, object), .builtin = method};
}

value builtin_method(runtime *rt, value object, value name)
{
    const builtin *table = object.kind == VALUE_STRING      ? builtin_string_methods
                           : object.kind == VALUE_DICT      ? builtin_dict_methods
                           : value_is_list_or_tuple(object) ? builtin_sequence_methods
                                                            : NULL;
    return table ? builtin_bind(rt, builtin_find(table, name), object) : ABSENT;
}

static void bind_keyword(invocation *c, const builtin *b, value name, value v)
{
    for (size_t i = 0; i < MAX_PARAMETERS && b->parameters[i]; i++) {
        if (value_is_text(name, b->parameters[i]) && c->arg[i].kind == VALUE_ABSENT) {
            c->arg[i] = v;
            return;
        }
    }
    runtime_fail(c->rt, "unexpected argument '%.*s' for '%s'", TEXT_OF(name), b->name);
}

value builtin_call(runtime *rt, const builtin *b, value self, arguments given)
{
    invocation c = {.rt = rt, .self = self, .rest = given, .variant = b->variant};
    for (size_t i = 0; i < MAX_PARAMETERS && b->parameters[i] && c.rest.positional.length; i++) {
        c.arg[i] = *c.rest.positional.items++;
        c.rest.positional.length--;
    }
    if (c.rest.positional.length && !b->variadic)
        runtime_fail(rt, "too many arguments for '%s'", b->name);
    for (size_t i = 0; !b->variadic && i < given.keywords.length; i++)
        bind_keyword(&c, b, given.keywords.items[2 * i], given.keywords.items[2 * i + 1]);
    for (int i = 0; i < b->n_required; i++)
        if (c.arg[i].kind == VALUE_ABSENT)
            runtime_fail(rt, "'%s' needs the argument '%s'", b->name, b->parameters[i]);
    runtime_enter(rt);
    value result = b->run(&c);
    runtime_leave(rt);
    return result;
}
