/* Numbers between two bounds, digit by digit. */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "grammar/json_syntax.h"

enum { WHOLE_DIGITS = 19, FRACTION_DIGITS = 20, EXPONENT_DIGITS = 2, NUMBER_WORK = 256 };

static const long double LARGEST = INT64_MAX;

/* In fixed point, with leading and trailing zeros. */
typedef struct {
    char digits[WHOLE_DIGITS + FRACTION_DIGITS];
    bool negative;
} decimal;

typedef struct {
    grammar_builder *b;
    int n_digits; /* WHOLE_DIGITS for integers */
    grammar_node digit;
} speller;

static decimal decimal_of(long double value, int n_fraction)
{
    char text[64];
    snprintf(text, sizeof text, "%0*.*Lf", WHOLE_DIGITS + (n_fraction ? 1 + n_fraction : 0), n_fraction,
             fabsl(value));
    decimal d = {.negative = value < 0};
    memset(d.digits, '0', sizeof d.digits);
    memcpy(d.digits, text, WHOLE_DIGITS);
    memcpy(d.digits + WHOLE_DIGITS, text + WHOLE_DIGITS + 1, n_fraction);
    return d;
}

static int first_nonzero(const decimal *d, int from)
{
    while (from < (int)sizeof d->digits && d->digits[from] == '0')
        from++;
    return from;
}

static bool zero_from(const decimal *d, int at)
{
    return first_nonzero(d, at) == sizeof d->digits;
}

static grammar_node any_digits_from(const speller *s, int at)
{
    grammar_builder *b = s->b;
    if (at > WHOLE_DIGITS)
        return grammar_repeat(b, s->digit, 0, s->n_digits - at);
    grammar_node fraction =
        GRAMMAR_SEQUENCE(b, builder_text(b, "."), grammar_repeat(b, s->digit, 1, s->n_digits - WHOLE_DIGITS));
    return GRAMMAR_SEQUENCE(b, grammar_repeat(b, s->digit, WHOLE_DIGITS - at, WHOLE_DIGITS - at),
                            builder_optional(b, fraction));
}

/* The digits from place `at` on. A bound is NULL once an earlier digit has moved away from it. */
static grammar_node digits_from(const speller *s, int at, const decimal *low, const decimal *high)
{
    grammar_builder *b = s->b;
    if (low && zero_from(low, at))
        low = NULL;
    if (at == s->n_digits || (!low && !high))
        return any_digits_from(s, at);
    int first = low ? low->digits[at] : '0', last = high ? high->digits[at] : '9';
    word_vec options = {0};
    if (low && high && first == last) {
        vec_push(&options,
                 GRAMMAR_SEQUENCE(b, builder_range(b, first, first), digits_from(s, at + 1, low, high)));
    } else {
        if (low)
            vec_push(&options,
                     GRAMMAR_SEQUENCE(b, builder_range(b, first, first), digits_from(s, at + 1, low, NULL)));
        if (high)
            vec_push(&options,
                     GRAMMAR_SEQUENCE(b, builder_range(b, last, last), digits_from(s, at + 1, NULL, high)));
        vec_push(&options, GRAMMAR_SEQUENCE(b, builder_range(b, first + !!low, last - !!high),
                                            any_digits_from(s, at + 1)));
    }
    grammar_node rest = builder_take_choice(b, &options);
    if (at == WHOLE_DIGITS)
        rest = GRAMMAR_SEQUENCE(b, builder_text(b, "."), rest);
    return at >= WHOLE_DIGITS && !low ? builder_optional(b, rest) : rest;
}

static int first_written(const decimal *d)
{
    int at = first_nonzero(d, 0);
    return MIN(at, WHOLE_DIGITS - 1);
}

/* Ignores signs. */
static grammar_node magnitudes(const speller *s, const decimal *low, const decimal *high)
{
    grammar_builder *b = s->b;
    int low_at = first_written(low), high_at = first_written(high);
    if (memcmp(low->digits, high->digits, sizeof low->digits) > 0)
        return NODE_NOTHING;
    if (low_at == high_at)
        return digits_from(s, low_at, low, high);
    decimal round = decimal_of(0, 0);
    round.digits[high_at] = '1';
    grammar_node between =
        GRAMMAR_SEQUENCE(b, builder_range(b, '1', '9'),
                         grammar_repeat(b, s->digit, WHOLE_DIGITS - low_at, WHOLE_DIGITS - high_at - 2),
                         any_digits_from(s, WHOLE_DIGITS));
    return GRAMMAR_CHOICE(b, digits_from(s, low_at, low, NULL), between,
                          digits_from(s, high_at, &round, high));
}

static grammar_node signed_range(grammar_builder *b, int n_digits, decimal low, decimal high)
{
    if (!builder_spend(b, NUMBER_WORK))
        return NODE_NOTHING;
    speller s = {b, n_digits, builder_range(b, '0', '9')};
    decimal zero = decimal_of(0, 0), least = zero;
    least.digits[n_digits - 1] = '1';
    grammar_node negative =
        low.negative ? magnitudes(&s, high.negative ? &high : &least, &low) : NODE_NOTHING;
    grammar_node positive = high.negative ? NODE_NOTHING : magnitudes(&s, low.negative ? &zero : &low, &high);
    return GRAMMAR_CHOICE(b, GRAMMAR_SEQUENCE(b, builder_text(b, "-"), negative), positive);
}

grammar_node syntax_integer(grammar_builder *b, number_bound low, number_bound high)
{
    long double first = fmaxl(-LARGEST, low.exclusive ? floorl(low.value) + 1 : ceill(low.value));
    long double last = fminl(LARGEST, high.exclusive ? ceill(high.value) - 1 : floorl(high.value));
    if (first > last)
        return NODE_NOTHING;
    grammar_node known = builder_recall(b, MEMO_INTEGER, (int64_t)first, (int64_t)last);
    if (known != NODE_UNSEEN)
        return known;
    return builder_remember(b, MEMO_INTEGER, (int64_t)first, (int64_t)last,
                            signed_range(b, WHOLE_DIGITS, decimal_of(first, 0), decimal_of(last, 0)));
}

/* The outermost double within a bound. `inwards` is 1 for a lower bound, and -1 for an upper one. */
static double nearest_within(number_bound bound, double inwards)
{
    double value = (double)bound.value;
    if ((bound.exclusive && value == bound.value) || (value - bound.value) * inwards < 0)
        value = nextafter(value, inwards * INFINITY);
    return inwards * value < -LARGEST ? inwards * -nextafter(0x1p63, 0) : value;
}

/* The shortest decimal that is read back as `value`, or else one just inside it. */
static decimal shortest_decimal(double value, double inwards)
{
    char text[64];
    for (int n_fraction = 0; n_fraction <= FRACTION_DIGITS; n_fraction++) {
        snprintf(text, sizeof text, "%.*f", n_fraction, value);
        if (strtod(text, NULL) == value)
            return decimal_of(value, n_fraction);
    }
    long double moved = value + inwards * powl(10, -FRACTION_DIGITS);
    decimal inside = decimal_of(moved * value < 0 ? 0 : moved, FRACTION_DIGITS);
    inside.negative &= !zero_from(&inside, 0);
    return inside;
}

static grammar_node any_number(grammar_builder *b)
{
    speller s = {b, WHOLE_DIGITS + FRACTION_DIGITS, builder_range(b, '0', '9')};
    grammar_node minus = builder_text(b, "-");
    /* One digit short, so that a whole number always fits 64 bits. */
    grammar_node whole = GRAMMAR_CHOICE(
        b, builder_text(b, "0"),
        GRAMMAR_SEQUENCE(b, builder_range(b, '1', '9'), grammar_repeat(b, s.digit, 0, WHOLE_DIGITS - 2)));
    grammar_node exponent = GRAMMAR_SEQUENCE(b, GRAMMAR_CHOICE(b, builder_text(b, "e"), builder_text(b, "E")),
                                             GRAMMAR_CHOICE(b, builder_text(b, "+"), minus, NODE_EMPTY),
                                             grammar_repeat(b, s.digit, 1, EXPONENT_DIGITS));
    return GRAMMAR_SEQUENCE(b, builder_optional(b, minus), whole, any_digits_from(&s, WHOLE_DIGITS),
                            builder_optional(b, exponent));
}

grammar_node syntax_number(grammar_builder *b, number_bound low, number_bound high)
{
    if (isinf(low.value) && isinf(high.value))
        return any_number(b);
    double first = nearest_within(low, 1), last = nearest_within(high, -1);
    if (first > last)
        return NODE_NOTHING;
    return signed_range(b, WHOLE_DIGITS + FRACTION_DIGITS, shortest_decimal(first, 1),
                        shortest_decimal(last, -1));
}
