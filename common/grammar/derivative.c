/* Derivatives of terms. A look-ahead is carried along as an assertion about the text that is left. */
#include "base/macros.h"
#include "grammar/terms.h"

typedef struct {
    grammar_builder *b;
    int32_t code;
    bool first;
} reading;

static int32_t word_of(const grammar_builder *b, term t, int index)
{
    return interner_get(&b->terms, t).words[1 + index];
}

static int count_words(const grammar_builder *b, term t)
{
    return interner_get(&b->terms, t).count - 1;
}

/* What must hold after the character if the term is to match no text before it. */
static term skipping(const reading *r, term t)
{
    grammar_builder *b = r->b;
    term_facts facts = term_about(b, t);
    if (t == TERM_NOTHING || facts.length.min > 0 || facts.kind == KIND_OF_MULTIPLE)
        return TERM_NOTHING;
    if (!facts.needs_machine)
        return TERM_EMPTY;
    if (facts.kind == KIND_OF_START)
        return r->first ? TERM_EMPTY : TERM_NOTHING;
    if (facts.kind == KIND_OF_REPEAT)
        return word_of(b, t, REPEAT_MIN) ? skipping(r, word_of(b, t, REPEAT_ITEM)) : TERM_EMPTY;
    if (facts.kind == KIND_OF_AHEAD || facts.kind == KIND_OF_NOT_AHEAD)
        return term_ahead(b, term_after(b, word_of(b, t, 0), r->code, r->first), facts.kind == KIND_OF_AHEAD);
    word_vec body = term_body(b, t);
    for (size_t i = 0; i < body.count; i++)
        body.items[i] = skipping(r, body.items[i]);
    return facts.kind == KIND_OF_CHOICE ? term_take_choice(b, &body) : term_take_sequence(b, &body);
}

/* Keeps choices on the outside, so that equal states are equal terms. */
static void add_each_then(grammar_builder *b, word_vec *options, term before, term heads, term tail)
{
    bool several = term_about(b, heads).kind == KIND_OF_CHOICE;
    for (int i = 0; i < (several ? count_words(b, heads) : 1); i++) {
        term head = term_then(b, before, several ? word_of(b, heads, i) : heads);
        vec_push(options, term_then(b, head, tail));
    }
}

static term after_sequence(const reading *r, term t)
{
    grammar_builder *b = r->b;
    word_vec options = {0};
    term skipped = TERM_EMPTY;
    for (int i = 0, count = count_words(b, t); i < count && skipped != TERM_NOTHING; i++) {
        term heads = term_after(b, word_of(b, t, i), r->code, r->first);
        if (heads != TERM_NOTHING) {
            word_vec rest = {0};
            vec_append(&rest, interner_get(&b->terms, t).words + 2 + i, (uint32_t)(count - 1 - i));
            add_each_then(b, &options, skipped, heads, term_take_sequence(b, &rest));
        }
        skipped = term_then(b, skipped, skipping(r, word_of(b, t, i)));
    }
    return term_take_choice(b, &options);
}

static term after_repeat(const reading *r, term t)
{
    grammar_builder *b = r->b;
    term item = word_of(b, t, REPEAT_ITEM), heads = term_after(b, item, r->code, r->first);
    if (heads == TERM_NOTHING)
        return heads;
    int min = word_of(b, t, REPEAT_MIN), max = word_of(b, t, REPEAT_MAX);
    max -= max != GRAMMAR_UNBOUNDED;
    word_vec options = {0};
    add_each_then(b, &options, TERM_EMPTY, heads, term_repeat(b, item, MAX(min - 1, 0), max));
    term skipped = min > 1 ? skipping(r, item) : TERM_NOTHING; /* Empty rounds may make up the count. */
    if (skipped != TERM_NOTHING)
        add_each_then(b, &options, skipped, heads, term_repeat(b, item, 0, max));
    return term_take_choice(b, &options);
}

/* Forgetting what cannot matter leaves multiples of 1,000 a few states, not a thousand. */
static void append_digit(int32_t multiple[MULTIPLE_WORDS], int digit)
{
    int64_t modulus = multiple[MULTIPLE_MODULUS],
            residue = (10LL * multiple[MULTIPLE_RESIDUE] + digit) % modulus;
    int64_t shifted = residue, n_suffixes = 1, kept = modulus;
    int wait = 0;
    for (; wait < multiple[MULTIPLE_WAIT] - 1 || (modulus - shifted) % modulus >= n_suffixes; wait++) {
        shifted = 10 * shifted % modulus;
        n_suffixes *= 10;
        kept /= (kept % 2 ? 1 : 2) * (kept % 5 ? 1 : 5);
    }
    multiple[MULTIPLE_RESIDUE] = (int32_t)(residue % kept);
    multiple[MULTIPLE_WAIT] = wait;
}

static term after_multiple(const reading *r, term t)
{
    int32_t next[MULTIPLE_WORDS];
    memcpy(next, interner_get(&r->b->terms, t).words + 1, sizeof next);
    bool beyond = next[MULTIPLE_IN_FRACTION] && !next[MULTIPLE_PLACES];
    if (r->code == '-' || (beyond && r->code == '0'))
        return t;
    if (r->code == '.') {
        next[MULTIPLE_IN_FRACTION] = true;
    } else if (r->code >= '0' && r->code <= '9' && !beyond) {
        append_digit(next, r->code - '0');
        next[MULTIPLE_PLACES] -= next[MULTIPLE_IN_FRACTION];
    } else {
        return TERM_NOTHING;
    }
    return term_multiple(r->b, next);
}

static term after_choice(const reading *r, term t)
{
    word_vec options = term_body(r->b, t);
    for (size_t i = 0; i < options.count; i++)
        options.items[i] = term_after(r->b, options.items[i], r->code, r->first);
    return term_take_choice(r->b, &options);
}

term term_after(grammar_builder *b, term t, int32_t code, bool first)
{
    static term (*const RULES[KIND_OF_MULTIPLE + 1])(const reading *,
                                                     term) = {[KIND_OF_SEQUENCE] = after_sequence,
                                                              [KIND_OF_CHOICE] = after_choice,
                                                              [KIND_OF_REPEAT] = after_repeat,
                                                              [KIND_OF_MULTIPLE] = after_multiple};
    term_kind kind = term_about(b, t).kind;
    if (t == TERM_ANYTHING)
        return t;
    if (kind == KIND_OF_CHARS) {
        word_span words = interner_get(&b->terms, t);
        return charset_holds((word_span){words.words + 1, words.count - 1}, code, code) ? TERM_EMPTY
                                                                                        : TERM_NOTHING;
    }
    if (!RULES[kind] || !builder_descend(b))
        return TERM_NOTHING;
    return builder_ascend(b, RULES[kind](&(reading){b, code, first}, t));
}

static bool multiple_may_end(const grammar_builder *b, term t)
{
    int64_t residue = word_of(b, t, MULTIPLE_RESIDUE);
    for (int i = 0; i < word_of(b, t, MULTIPLE_PLACES); i++)
        residue = 10 * residue % word_of(b, t, MULTIPLE_MODULUS);
    return !residue && word_of(b, t, MULTIPLE_WAIT) <= word_of(b, t, MULTIPLE_PLACES);
}

bool term_may_end(grammar_builder *b, term t, bool first)
{
    term_facts facts = term_about(b, t);
    if (t == TERM_NOTHING || facts.length.min > 0 || !builder_spend(b, 1))
        return false;
    if (!facts.needs_machine)
        return true;
    switch (facts.kind) {
    case KIND_OF_START:
        return first;
    case KIND_OF_MULTIPLE:
        return multiple_may_end(b, t);
    case KIND_OF_REPEAT:
        return !word_of(b, t, REPEAT_MIN) || term_may_end(b, word_of(b, t, REPEAT_ITEM), first);
    case KIND_OF_AHEAD:
    case KIND_OF_NOT_AHEAD:
        return term_may_end(b, word_of(b, t, 0), first) == (facts.kind == KIND_OF_AHEAD);
    default:
        for (int i = 0; i < count_words(b, t); i++)
            if (term_may_end(b, word_of(b, t, i), first) == (facts.kind == KIND_OF_CHOICE))
                return facts.kind == KIND_OF_CHOICE;
        return facts.kind == KIND_OF_SEQUENCE;
    }
}

bool term_matches(grammar_builder *b, term t, text_span text)
{
    for (size_t at = 0; at < text.length && t != TERM_NOTHING && t != TERM_ANYTHING;) {
        bool first = !at;
        t = term_after(b, t, utf8_next(text, &at), first);
    }
    return term_may_end(b, t, !text.length);
}
