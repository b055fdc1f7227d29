/* Values that do not meet a schema, for "not", "if" and the other branches of "oneOf". A value must break one
 * of its keywords, so each way of doing that is a branch. Ways that cannot be written are left out. */
#include <math.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/schema.h"

typedef struct {
    const schema_compiler *c;
    demands own, refused; /* what the value meets, and what it must not meet all of */
    type_set types;       /* that both allow */
    value_form form;
    word_vec options;
} negation;

static bool lists_are_apart(const schema_compiler *c, const demands *one, const demands *other)
{
    const json_t *left = demands_listing(one), *right = demands_listing(other), *value;
    for (size_t i = 0; right && (value = schema_listed_value(left, i)); i++)
        if (schema_lists(c, right, value) || c->b->failed)
            return false;
    return left && right;
}

typedef enum { MAY_OVERLAP, APART_BY_TYPE, APART_BY_LIST } distance;

static distance members_distance(const negation *n, const char *key)
{
    const schema_compiler *c = n->c;
    demands refused = demands_of_member(c, &n->refused, key);
    demands own = refused.count ? demands_of_member(c, &n->own, key) : (demands){0};
    distance found = lists_are_apart(c, &own, &refused)                    ? APART_BY_LIST
                     : demands_types(c, &own) & demands_types(c, &refused) ? MAY_OVERLAP
                                                                           : APART_BY_TYPE;
    vec_free(&own);
    vec_free(&refused);
    return found;
}

/* Looks for one demand that keeps objects apart at little or no loss: they are so already, or the refused
 * ones need a key that would not be written, or a tag (a discriminator) tells them apart and is then always
 * written. */
static bool find_separator(const negation *n, demand *out)
{
    key_list own = demands_keys(n->c, &n->own), refused = demands_keys(n->c, &n->refused);
    const char *tag = NULL, *unwritten = NULL;
    bool apart = false;
    for (size_t i = 0; i < own.list.count && !apart && !n->c->b->failed; i++) {
        named_key key = own.list.items[i];
        distance d = key.required || !tag ? members_distance(n, key.name) : MAY_OVERLAP;
        apart = key.required && d != MAY_OVERLAP;
        tag = d == APART_BY_LIST ? key.name : tag;
    }
    for (size_t i = 0; i < refused.list.count && !unwritten; i++)
        if (refused.list.items[i].required && !json_object_get(own.places, refused.list.items[i].name))
            unwritten = refused.list.items[i].name;
    key_list_free(&own);
    key_list_free(&refused);
    *out = apart ? (demand){.kind = DEMAND_TYPES, .number = TYPE_ANY}
           : tag ? (demand){.kind = DEMAND_HAS, .key = tag}
                 : (demand){.kind = DEMAND_LACKS, .key = unwritten};
    return apart || unwritten || tag;
}

static demands begin_way(const negation *n, type_set types)
{
    demands way = demands_without(&n->own, SIZE_MAX);
    demands_add(n->c, &way, (demand){.kind = DEMAND_TYPES, .number = (int32_t)types});
    return way;
}

static void end_way(negation *n, demands *way)
{
    grammar_node node = schema_take(n->c, way, n->form);
    vec_push(&n->options, node);
}

static void add_way(negation *n, type_set types, demand added)
{
    if (!(types &= n->types))
        return;
    demands way = begin_way(n, types);
    demands_add(n->c, &way, added);
    end_way(n, &way);
}

static void break_string_keywords(negation *n, const json_t *schema)
{
    grammar_builder *b = n->c->b;
    count_range length = schema_count_range(n->c, schema, "minLength", "maxLength");
    const json_t *pattern = schema_member(n->c, schema, "pattern", JSON_STRING);
    term broken = term_repeat(b, TERM_ANY_CHARACTER, 0, length.min - 1);
    if (length.max != GRAMMAR_UNBOUNDED)
        broken = term_or(b, broken, term_repeat(b, TERM_ANY_CHARACTER, length.max + 1, GRAMMAR_UNBOUNDED));
    if (pattern) {
        text_span text = {json_string_value(pattern), json_string_length(pattern)};
        broken = term_or(b, broken, term_not(b, schema_pattern(n->c, text, "pattern")));
    }
    if (broken != TERM_NOTHING)
        add_way(n, TYPE_STRING, (demand){.kind = DEMAND_TERM, .number = broken});
}

static void break_keywords(negation *n, const json_t *schema)
{
    const schema_compiler *c = n->c;
    if (schema_has_list(schema))
        add_way(n, TYPE_ANY, (demand){.kind = DEMAND_UNLISTED, .json = schema});
    if (n->types & TYPE_STRING)
        break_string_keywords(n, schema);
    for (int inwards = -1; inwards <= 1; inwards += 2)
        if (!isinf(schema_bound(c, schema, inwards).value))
            add_way(n, TYPE_NUMBER, (demand){.kind = DEMAND_BEYOND, .number = inwards, .json = schema});
    count_range count = schema_count_range(c, schema, "minItems", "maxItems");
    if (count.min)
        add_way(n, TYPE_ARRAY, (demand){.kind = DEMAND_MAX_ITEMS, .number = count.min - 1});
    if (count.max != GRAMMAR_UNBOUNDED)
        add_way(n, TYPE_ARRAY, (demand){.kind = DEMAND_MIN_ITEMS, .number = count.max + 1});
    if (schema_of_item(c, schema, 0))
        add_way(n, TYPE_ARRAY, (demand){.kind = DEMAND_FIRST_NOT, .json = schema_of_item(c, schema, 0)});
}

static bool holds(const json_list *schemas, const json_t *wanted)
{
    for (size_t i = 0; i < schemas->count; i++)
        if (schemas->items[i] == wanted)
            return true;
    return false;
}

/* Each way also rules out the earlier ones where that is simple, so that few of them fit one text. */
static void break_members(negation *n)
{
    const schema_compiler *c = n->c;
    key_list own = demands_keys(c, &n->own), refused = demands_keys(c, &n->refused);
    for (size_t i = 0; i < refused.list.count && !c->b->failed; i++) {
        const char *key = refused.list.items[i].name;
        if (refused.list.items[i].required) {
            add_way(n, TYPE_OBJECT, (demand){.kind = DEMAND_LACKS, .key = key});
            demands_add(c, &n->own, (demand){.kind = DEMAND_HAS, .key = key});
        }
    }
    const key_list *keys = own.any_declared ? &own : &refused;
    for (size_t i = 0; i < keys->list.count && !c->b->failed; i++) {
        const char *key = keys->list.items[i].name;
        if (members_distance(n, key) != MAY_OVERLAP) {
            add_way(n, TYPE_OBJECT, (demand){.kind = DEMAND_HAS, .key = key});
            demands_add(c, &n->own, (demand){.kind = DEMAND_LACKS, .key = key});
            continue;
        }
        json_list met = demands_member_schemas(c, &n->own, key),
                  broken = demands_member_schemas(c, &n->refused, key);
        for (size_t at = 0; at < broken.count; at++)
            if (!holds(&met, broken.items[at]))
                add_way(n, TYPE_OBJECT, (demand){.kind = DEMAND_HAS, .json = broken.items[at], .key = key});
        vec_free(&met);
        vec_free(&broken);
    }
    key_list_free(&own);
    key_list_free(&refused);
}

static void break_choice(negation *n, const demand *choice)
{
    demands way = begin_way(n, n->types);
    if (choice->kind == DEMAND_NOT)
        demands_add_schema(n->c, &way, choice->json);
    for (size_t i = 0; choice->kind != DEMAND_NOT && i < json_array_size(choice->json) && !n->c->b->failed;
         i++)
        demands_add(n->c, &way, (demand){.kind = DEMAND_NOT, .json = json_array_get(choice->json, i)});
    end_way(n, &way);
}

static grammar_node compile_ways(negation *n, type_set other_types)
{
    demands way = begin_way(n, other_types);
    end_way(n, &way);
    for (const demand *each = n->refused.items; each && each < n->refused.items + n->refused.count; each++) {
        if (each->kind == DEMAND_KEYWORDS)
            break_keywords(n, each->json);
        else if (each->kind == DEMAND_ANY_OF || each->kind == DEMAND_ONE_OF || each->kind == DEMAND_NOT)
            break_choice(n, each);
    }
    demand separator;
    if (n->types & TYPE_OBJECT && find_separator(n, &separator))
        add_way(n, TYPE_OBJECT, separator);
    else if (n->types & TYPE_OBJECT)
        break_members(n);
    word_vec_sort_unique(&n->options);
    return builder_take_choice(n->c->b, &n->options);
}

grammar_node schema_negations(const schema_compiler *c, demands *d, value_form form)
{
    grammar_node node = NODE_UNSEEN;
    for (size_t i = 0; i < d->count && node == NODE_UNSEEN;) {
        if (d->items[i].kind != DEMAND_NOT) {
            i++;
            continue;
        }
        negation n = {.c = c, .form = form};
        demands_add_schema(c, &n.refused, d->items[i].json);
        vec_remove(d, i);
        n.own = *d;
        type_set types = schema_written_types(c, d);
        n.types = types & demands_types(c, &n.refused);
        demand separator = {.kind = DEMAND_TYPES, .number = (int32_t)types};
        if (!n.types || lists_are_apart(c, d, &n.refused) ||
            (n.types == TYPE_OBJECT && find_separator(&n, &separator))) {
            demands_add(c, d, separator);
            demands_add(c, d, (demand){.kind = DEMAND_TYPES, .number = (int32_t)types});
        } else {
            node = compile_ways(&n, types & ~n.types);
            *d = n.own;
        }
        vec_free(&n.refused);
        node = c->b->failed ? NODE_NOTHING : node;
    }
    return node;
}
