/* The keywords of numbers and strings, and listed values. */
#include <math.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/regex.h"
#include "grammar/schema.h"

enum { MAX_STEP_PLACES = 18 };

static long double exact_value(const json_t *number)
{
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* `inwards` is 1 for the lower bound, and -1 for the upper one. */
static void tighten(number_bound *bound, number_bound other, int inwards)
{
    if (inwards * other.value > inwards * bound->value || (other.value == bound->value && other.exclusive))
        *bound = other;
}

number_bound schema_bound(const schema_compiler *c, const json_t *schema, int inwards)
{
    static const char *const NAMES[2][2] = {{"maximum", "exclusiveMaximum"}, {"minimum", "exclusiveMinimum"}};
    number_bound bound = {.value = -inwards * INFINITY};
    for (int exclusive = 0; exclusive < 2; exclusive++) {
        const char *keyword = NAMES[inwards > 0][exclusive];
        const json_t *number = json_field(schema, keyword);
        if (json_is_number(number))
            tighten(&bound, (number_bound){exact_value(number), exclusive}, inwards);
        else if (exclusive && json_is_boolean(number)) /* as in draft 4 and OpenAPI 3.0 */
            bound.exclusive = json_is_true(number);
        else if (number)
            builder_fail(c->b, "\"%s\" must be a number", keyword);
    }
    return bound;
}

static number_bound bound_of(const schema_compiler *c, const demands *d, int inwards)
{
    number_bound bound = {.value = -inwards * INFINITY};
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS)
        tighten(&bound, schema_bound(c, each->json, inwards), inwards);
    FOR_EACH_DEMAND (each, d, DEMAND_BEYOND) {
        number_bound crossed = schema_bound(c, each->json, each->number);
        if (each->number == -inwards)
            tighten(&bound, (number_bound){crossed.value, !crossed.exclusive}, inwards);
    }
    return bound;
}

/* A step is taken as the shortest decimal that it could have been written as. */
static term multiples_of(const schema_compiler *c, const json_t *step)
{
    double value = json_number_value(step), scale = 1;
    for (int places = 0; value > 0 && places <= MAX_STEP_PLACES; places++, scale *= 10) {
        double modulus = round(value * scale);
        if (modulus <= INT32_MAX && modulus / scale == value)
            return term_multiple(
                c->b,
                (int32_t[MULTIPLE_WORDS]){[MULTIPLE_MODULUS] = (int32_t)modulus, [MULTIPLE_PLACES] = places});
    }
    builder_fail(c->b, "\"multipleOf\" must be a positive number of up to nine digits");
    return TERM_NOTHING;
}

static term multiples_term(const schema_compiler *c, const demands *d, bool whole)
{
    term all = TERM_ANYTHING;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        const json_t *step = json_field(each->json, "multipleOf");
        if (step && !(whole && json_number_value(step) == 1))
            all = term_both(c->b, multiples_of(c, step), all);
    }
    return all;
}

/* As integers are written. */
static term unlisted_numbers(const schema_compiler *c, const demands *d, bool *any)
{
    word_vec listed = {0};
    const json_t *value;
    FOR_EACH_DEMAND (each, d, DEMAND_UNLISTED) {
        for (size_t i = 0; (value = schema_listed_value(each->json, i)) && builder_spend(c->b, 1); i++) {
            *any |= json_is_number(value);
            char *text = json_is_number(value) ? xformat("%.0Lf", exact_value(value) + 0) : NULL;
            if (text && schema_type_of(value) == TYPE_INTEGER)
                vec_push(&listed, term_literal(c->b, (text_span){text, strlen(text)}));
            free(text);
        }
    }
    return term_not(c->b, term_take_choice(c->b, &listed));
}

grammar_node schema_number(const schema_compiler *c, const demands *d, type_set types)
{
    grammar_builder *b = c->b;
    bool whole = !(types & TYPE_FRACTION); /* A fraction has too many spellings to be kept from a list. */
    term unlisted = unlisted_numbers(c, d, &whole);
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS)
        whole |= json_is_integer(json_field(each->json, "multipleOf"));
    number_bound low = bound_of(c, d, 1), high = bound_of(c, d, -1);
    grammar_node range = whole ? syntax_integer(b, low, high) : syntax_number(b, low, high);
    term numbers = term_both(b, multiples_term(c, d, whole), unlisted);
    if (!(types & TYPE_INTEGER) && !whole) {
        static const char FRACTION[] =
            "-?\\d{1,9}\\.\\d{0,5}[1-9]"; /* short enough not to round to a whole */
        numbers = term_both(b, regex_parse(b, (text_span){FRACTION, strlen(FRACTION)}, ""), numbers);
    } else if (!(types & TYPE_INTEGER)) {
        return NODE_NOTHING;
    }
    if (numbers == TERM_ANYTHING)
        return range;
    return term_grammar(b, term_both(b, numbers, term_of_node(b, range)), ANY_COUNT, SPELT_BARE);
}

static text_span span_of(const json_t *string)
{
    return (text_span){json_string_value(string), json_string_length(string)};
}

static term patterns_term(const schema_compiler *c, const demands *d)
{
    term all = TERM_ANYTHING;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        const json_t *pattern = schema_member(c, each->json, "pattern", JSON_STRING);
        if (pattern)
            all = term_both(c->b, schema_pattern(c, span_of(pattern), "pattern"), all);
    }
    FOR_EACH_DEMAND (each, d, DEMAND_TERM)
        all = term_both(c->b, each->number, all);
    return all;
}

term schema_string_term(const schema_compiler *c, const demands *d)
{
    grammar_builder *b = c->b;
    term all = patterns_term(c, d);
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        const char *format = json_string_value(schema_member(c, each->json, "format", JSON_STRING));
        if (format)
            all = term_both(b, regex_of_format(b, format), all);
    }
    FOR_EACH_DEMAND (each, d, DEMAND_UNLISTED) {
        word_vec listed = {0};
        const json_t *value;
        for (size_t i = 0; (value = schema_listed_value(each->json, i)) && builder_spend(b, 1); i++)
            if (json_is_string(value))
                vec_push(&listed, term_literal(b, span_of(value)));
        all = term_both(b, term_not(b, term_take_choice(b, &listed)), all);
    }
    return all;
}

/* What the scalars in a list are checked against. Formats are not: they give only the usual strings. */
typedef struct {
    type_set types;
    number_bound low, high;
    count_range length;
    term strings, numbers;
} scalar_rules;

static bool fits(const schema_compiler *c, const scalar_rules *rules, const json_t *value)
{
    if (!(schema_type_of(value) & rules->types))
        return false;
    if (json_is_string(value)) {
        int64_t length = (int64_t)utf8_count_characters(json_string_value(value), json_string_length(value));
        return rules->length.min <= length && length <= rules->length.max &&
               term_matches(c->b, rules->strings, span_of(value));
    }
    if (!json_is_number(value))
        return true;
    long double number = exact_value(value);
    buf text = {0};
    syntax_print_scalar(value, &text);
    bool divides = term_matches(c->b, rules->numbers, (text_span){text.data, text.length});
    buf_free(&text);
    return divides && (rules->low.exclusive ? number > rules->low.value : number >= rules->low.value) &&
           (rules->high.exclusive ? number < rules->high.value : number <= rules->high.value);
}

static bool in_every_list(const schema_compiler *c, const demands *d, const json_t *own, const json_t *value)
{
    bool own_is_plain = !json_object_get(own, "const") || !json_field(own, "enum");
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS)
        if ((each->json != own || !own_is_plain) && !schema_lists(c, each->json, value))
            return false;
    FOR_EACH_DEMAND (each, d, DEMAND_UNLISTED)
        if (schema_lists(c, each->json, value))
            return false;
    return true;
}

json_list schema_listed_values(const schema_compiler *c, const demands *d)
{
    scalar_rules rules = {.types = demands_types(c, d),
                          .low = bound_of(c, d, 1),
                          .high = bound_of(c, d, -1),
                          .length = demands_count_range(c, d, "minLength", "maxLength"),
                          .strings = patterns_term(c, d),
                          .numbers = multiples_term(c, d, false)};
    const json_t *listing = demands_listing(d), *value;
    json_list values = {0};
    type_set found = 0, concerned = 0;
    for (size_t i = 0; (value = schema_listed_value(listing, i)); i++) {
        if (!builder_spend(c->b, 8 + d->count + json_string_length(value)))
            break;
        if (fits(c, &rules, value) && in_every_list(c, d, listing, value)) {
            vec_push(&values, value);
            found |= schema_type_of(value);
        }
    }
    for (size_t i = 0; i < d->count; i++) {
        if (d->items[i].kind == DEMAND_KEYWORDS)
            concerned |= schema_check_keywords(c, d->items[i].json);
        else if (d->items[i].kind >= DEMAND_MIN_ITEMS)
            concerned |= TYPE_ARRAY | TYPE_OBJECT;
    }
    if (found & concerned & (TYPE_ARRAY | TYPE_OBJECT))
        builder_fail(c->b, "\"%s\" is not supported together with keywords for arrays or objects",
                     json_object_get(listing, "const") ? "const" : "enum");
    return values;
}
