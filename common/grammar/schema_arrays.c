/* The keywords of arrays. */
#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/schema.h"

/* Older drafts write a tuple as a list in "items". */
static const json_t *prefix_of(const schema_compiler *c, const json_t *schema)
{
    const json_t *prefix = schema_member(c, schema, "prefixItems", JSON_ARRAY),
                 *items = json_field(schema, "items");
    return prefix || !json_is_array(items) ? prefix : items;
}

const json_t *schema_of_item(const schema_compiler *c, const json_t *schema, size_t index)
{
    const json_t *prefix = prefix_of(c, schema), *items = json_field(schema, "items");
    if (index < json_array_size(prefix))
        return json_array_get(prefix, index);
    return items && items == prefix ? json_field(schema, "additionalItems") : items;
}

static demands demands_of_item(const schema_compiler *c, const demands *d, size_t index)
{
    demands item = {0};
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS)
        demands_add_schema(c, &item, schema_of_item(c, each->json, index));
    FOR_EACH_DEMAND (each, d, DEMAND_FIRST_NOT)
        if (!index)
            demands_add(c, &item, (demand){.kind = DEMAND_NOT, .json = each->json});
    return item;
}

static grammar_node compile_item(const schema_compiler *c, const demands *d, size_t index)
{
    demands item = demands_of_item(c, d, index);
    return schema_take(c, &item, AS_JSON);
}

/* Items can be kept apart if they are a few listed strings. */
static grammar_node compile_set(const schema_compiler *c, const demands *d, count_range count, int n_prefix)
{
    grammar_builder *b = c->b;
    demands item = demands_of_item(c, d, 0);
    bool listed = demands_listing(&item) && demands_types(c, &item) == TYPE_STRING && !n_prefix;
    for (size_t i = 0; i < item.count; i++)
        listed &= item.items[i].kind > DEMAND_NOT;
    json_list values = listed ? schema_listed_values(c, &item) : (json_list){0};
    word_vec members = {0};
    for (size_t i = 0; i < values.count; i++)
        vec_push(&members, syntax_values(b, &values.items[i], 1));
    word_vec_sort_unique(&members);
    grammar_node node = NODE_NOTHING;
    if (!listed || members.count > MAX_ORDER_MEMBERS || count.min > 1 || count.max < (int)members.count)
        builder_fail(b, "\"uniqueItems\" is supported only for an enum of up to %d strings, in any number",
                     MAX_ORDER_MEMBERS);
    else
        node = builder_any_order(b, word_vec_span(&members), 0, 0, syntax_separator(b, ","));
    vec_free(&item);
    vec_free(&values);
    vec_free(&members);
    return syntax_enclosed(b, "[]", node, count.min == 0);
}

grammar_node schema_array(const schema_compiler *c, const demands *d)
{
    grammar_builder *b = c->b;
    count_range count = demands_count_range(c, d, "minItems", "maxItems");
    size_t n_special = 0;
    bool unique = false;
    for (const demand *each = d->items; each && each < d->items + d->count; each++) {
        if (each->kind == DEMAND_KEYWORDS) {
            n_special = MAX(n_special, json_array_size(prefix_of(c, each->json)));
            unique |= json_is_true(json_field(each->json, "uniqueItems"));
        }
        n_special = MAX(n_special, each->kind == DEMAND_FIRST_NOT);
        count.min =
            MAX(count.min, each->kind == DEMAND_MIN_ITEMS ? each->number : each->kind == DEMAND_FIRST_NOT);
        count.max = MIN(count.max, each->kind == DEMAND_MAX_ITEMS ? each->number : GRAMMAR_UNBOUNDED);
    }
    if (count.min > count.max)
        return NODE_NOTHING;
    int n_prefix = (int)MIN(n_special, (size_t)count.max);
    if (unique && count.max > 1)
        return compile_set(c, d, count, n_prefix);
    grammar_node item = compile_item(c, d, n_special), comma = syntax_separator(b, ",");
    if (!n_prefix)
        return syntax_list(b, "[]", item, count);
    grammar_node rest = grammar_repeat(b, GRAMMAR_SEQUENCE(b, comma, item), MAX(count.min - n_prefix, 0),
                                       count.max == GRAMMAR_UNBOUNDED ? count.max : count.max - n_prefix);
    for (int i = n_prefix - 1; i >= 0 && !b->failed; i--) {
        rest = GRAMMAR_SEQUENCE(b, i ? comma : NODE_EMPTY, compile_item(c, d, i), rest);
        if (i && i >= count.min)
            rest = builder_optional(b, rest);
    }
    return syntax_enclosed(b, "[]", rest, count.min == 0);
}
