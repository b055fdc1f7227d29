/* Global functions: Jinja's, and the two that transformers adds. */
#include <time.h>

#include "router/template/build.h"
#include "router/template/builtin.h"
#include "router/template/print.h"
#include "router/template/unicode.h"

enum { MAX_RANGE_ITEMS = 100000 /* As in Jinja's sandbox. */, STEPS_PER_DATE = 200 };

static value range(const invocation *c)
{
    runtime *rt = c->rt;
    bool has_start = c->arg[1].kind != VALUE_ABSENT;
    int64_t at = has_start ? value_need_int(rt, c->arg[0]) : 0, stop = value_need_int(rt, c->arg[has_start]);
    int64_t step = value_need_int(rt, value_or(c->arg[2], value_int(1)));
    if (step == 0)
        runtime_fail(rt, "a range's step is zero");
    size_t start = items_begin(rt);
    for (size_t count = 0; step > 0 ? at < stop : at > stop; count++) {
        if (count == MAX_RANGE_ITEMS)
            runtime_fail(rt, "a range has more than %d items", MAX_RANGE_ITEMS);
        items_add(rt, value_int(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return items_end(rt, start, VALUE_RANGE);
}

static void put_pairs(runtime *rt, size_t start, value source)
{
    value_need_defined(rt, source);
    value pairs = source.kind == VALUE_DICT ? value_pairs(rt, source) : value_list(rt, source);
    for (size_t i = 0; i < pairs.length; i++) {
        value pair = value_list(rt, pairs.items[i]);
        if (pair.length != 2)
            runtime_fail(rt, "a dict is made of pairs");
        items_put(rt, start, pair.items[0], pair.items[1]);
    }
}

static value make_dict(const invocation *c)
{
    if (c->rest.positional.length)
        runtime_fail(c->rt, "a dict is made from one collection at most");
    size_t start = items_begin(c->rt);
    if (c->arg[0].kind != VALUE_ABSENT)
        put_pairs(c->rt, start, c->arg[0]);
    put_pairs(c->rt, start, c->rest.keywords);
    return items_end(c->rt, start, VALUE_DICT);
}

static value make_namespace(const invocation *c)
{
    return (value){.kind = VALUE_NAMESPACE, .cell = build_cell(c->rt, make_dict(c))};
}

/* A joiner's object is a list of what it returns now and what it returns later. */
static value next_separator(const invocation *c)
{
    value now = c->self.items[0];
    c->self.items[0] = c->self.items[1];
    return now;
}

static value make_joiner(const invocation *c)
{
    static const builtin joiner = {"joiner", .run = next_separator};
    size_t start = items_begin(c->rt);
    items_add(c->rt, value_literal(""));
    items_add(c->rt, value_or(c->arg[0], value_literal(", ")));
    return builtin_bind(c->rt, &joiner, items_end(c->rt, start, VALUE_LIST));
}

static value raise_exception(const invocation *c)
{
    value message = print_to_string(c->rt, c->arg[0]);
    runtime_fail(c->rt, "%.*s", TEXT_OF(message));
}

/* Python handles %f, and leaves out the zone of a time that has none. */
static void add_time_field(runtime *rt, value directive, const struct tm *local, long microseconds)
{
    char text[128];
    runtime_charge(rt, STEPS_PER_DATE);
    if (value_is_text(directive, "%f"))
        text_add_format(rt, "%06ld", microseconds);
    else if (!value_is_text(directive, "%z") && !value_is_text(directive, "%Z"))
        text_add(rt, value_bytes(text, strftime(text, sizeof text, text_terminated(rt, directive), local)));
}

static value strftime_now(const invocation *c)
{
    runtime *rt = c->rt;
    value format = value_need_string(rt, c->arg[0]);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    size_t start = text_begin(rt), from = 0;
    for (int64_t mark; (mark = unicode_find(rt, format, value_literal("%"), from)) >= 0;) {
        text_add(rt, text_part(format, from, mark));
        for (from = mark + 1; from < format.length;) {
            int32_t letter = unicode_next(format, &from);
            if (letter <= 0 || letter >= 0x80 || !strchr("_-^#EO0123456789", letter))
                break;
        }
        add_time_field(rt, text_part(format, mark, from), &local, now.tv_nsec / 1000);
    }
    text_add(rt, text_part(format, from, format.length));
    return text_end(rt, start);
}

const builtin builtin_functions[] = {
    {"dict", make_dict, {"source"}, .variadic = true},
    {"joiner", make_joiner, .parameters = {"sep"}},
    {"namespace", make_namespace, {"source"}, .variadic = true},
    {"raise_exception", raise_exception, {"message"}, .n_required = 1},
    {"range", range, {"start", "stop", "step"}, .n_required = 1},
    {"strftime_now", strftime_now, {"format"}, .n_required = 1},
    {0},
};
