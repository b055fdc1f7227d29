#include "grammar/terms.h"

#include "base/macros.h"

static int capped(int64_t length)
{
    return (int)MIN(length, GRAMMAR_UNBOUNDED);
}

static term_facts facts_of(const grammar_builder *b, term_kind kind, word_span body)
{
    term_facts facts = {.kind = kind, .needs_machine = kind > KIND_OF_REPEAT};
    count_range *length = &facts.length;
    if (kind == KIND_OF_CHARS || kind == KIND_OF_MULTIPLE)
        *length = kind == KIND_OF_CHARS ? (count_range){1, 1} : ANY_COUNT;
    if (kind == KIND_OF_REPEAT) {
        term_facts item = term_about(b, body.words[REPEAT_ITEM]);
        facts.needs_machine = item.needs_machine;
        *length = (count_range){capped((int64_t)item.length.min * body.words[REPEAT_MIN]),
                                capped((int64_t)item.length.max * body.words[REPEAT_MAX])};
    }
    for (int i = 0; (kind == KIND_OF_SEQUENCE || kind == KIND_OF_CHOICE) && i < body.count; i++) {
        term_facts part = term_about(b, body.words[i]);
        facts.needs_machine |= part.needs_machine;
        if (kind == KIND_OF_SEQUENCE || !i)
            *length = (count_range){capped((int64_t)length->min + part.length.min),
                                    capped((int64_t)length->max + part.length.max)};
        else
            *length = (count_range){MIN(length->min, part.length.min), MAX(length->max, part.length.max)};
    }
    return facts;
}

static term intern(grammar_builder *b, term_kind kind, word_span body)
{
    b->scratch.count = 0;
    vec_push(&b->scratch, kind);
    vec_append(&b->scratch, body.words, (uint32_t)body.count);
    term t = interner_put(&b->terms, word_vec_span(&b->scratch));
    if ((size_t)t == b->term_facts.count) {
        term_facts facts = facts_of(b, kind, body);
        vec_push(&b->term_facts, facts);
    }
    return t;
}

static term put_term(grammar_builder *b, term_kind kind, word_span body)
{
    return builder_spend(b, 2 + body.count) ? intern(b, kind, body) : TERM_NOTHING;
}

void terms_begin(grammar_builder *b)
{
    intern(b, KIND_OF_CHOICE, (word_span){0});
    intern(b, KIND_OF_SEQUENCE, (word_span){0});
    intern(b, KIND_OF_CHARS,
           (word_span){(int32_t[]){0, FIRST_SURROGATE - 1, LAST_SURROGATE + 1, MAX_CODE}, 4});
    intern(b, KIND_OF_REPEAT,
           (word_span){(int32_t[]){TERM_ANY_CHARACTER, 0, GRAMMAR_UNBOUNDED}, REPEAT_WORDS});
    intern(b, KIND_OF_START, (word_span){0});
    CHECK(intern(b, KIND_OF_AHEAD, (word_span){&(int32_t){TERM_EMPTY}, 1}) == TERM_END);
}

word_vec term_body(const grammar_builder *b, term t)
{
    word_span words = interner_get(&b->terms, t);
    word_vec body = {0};
    vec_append(&body, words.words + 1, (uint32_t)words.count - 1);
    return body;
}

static term take_list(grammar_builder *b, term_kind kind, word_vec *list)
{
    term t = list->count == 1 ? list->items[0] : put_term(b, kind, word_vec_span(list));
    vec_free(list);
    return t;
}

term term_take_chars(grammar_builder *b, word_vec *tidy_set)
{
    return take_list(b, tidy_set->count ? KIND_OF_CHARS : KIND_OF_CHOICE, tidy_set);
}

/* Splices in the items that are lists of this kind themselves. */
static void flatten(grammar_builder *b, term_kind kind, word_vec *list)
{
    word_vec flat = {0};
    for (size_t i = 0; i < list->count && !b->failed; i++) {
        word_span words = interner_get(&b->terms, list->items[i]);
        if (words.words[0] != (int32_t)kind)
            vec_push(&flat, list->items[i]);
        else if (builder_spend(b, words.count / 4))
            vec_append(&flat, words.words + 1, (uint32_t)words.count - 1);
    }
    vec_free(list);
    *list = flat;
}

term term_take_sequence(grammar_builder *b, word_vec *parts)
{
    flatten(b, KIND_OF_SEQUENCE, parts);
    size_t n_kept = 0;
    for (size_t i = 0; i < parts->count; i++) {
        term part = parts->items[i];
        if (part == TERM_NOTHING) {
            vec_free(parts);
            return TERM_NOTHING;
        }
        bool idempotent = part == TERM_ANYTHING || !term_about(b, part).length.max;
        if (!n_kept || part != parts->items[n_kept - 1] || !idempotent)
            parts->items[n_kept++] = part;
    }
    parts->count = n_kept;
    return take_list(b, KIND_OF_SEQUENCE, parts);
}

term term_take_choice(grammar_builder *b, word_vec *options)
{
    flatten(b, KIND_OF_CHOICE, options);
    word_vec_sort_unique(options);
    for (size_t i = 0; i < options->count; i++) {
        if (options->items[i] == TERM_ANYTHING) {
            vec_free(options);
            return TERM_ANYTHING;
        }
    }
    return take_list(b, KIND_OF_CHOICE, options);
}

static word_vec pair(term first, term second)
{
    word_vec list = {0};
    vec_push(&list, first);
    vec_push(&list, second);
    return list;
}

term term_then(grammar_builder *b, term first, term second)
{
    if (first <= TERM_EMPTY || second <= TERM_EMPTY)
        return first == TERM_EMPTY ? second : second == TERM_EMPTY ? first : TERM_NOTHING;
    word_vec parts = pair(first, second);
    return term_take_sequence(b, &parts);
}

term term_or(grammar_builder *b, term one, term other)
{
    if (one == TERM_NOTHING || other == TERM_NOTHING)
        return MAX(one, other);
    word_vec options = pair(one, other);
    return term_take_choice(b, &options);
}

term term_repeat(grammar_builder *b, term item, int min, int max)
{
    if (min > max)
        return TERM_NOTHING;
    if (max == 0 || item == TERM_EMPTY || item == TERM_NOTHING)
        return min ? item : TERM_EMPTY;
    if (min == 1 && max == 1)
        return item;
    return put_term(b, KIND_OF_REPEAT, (word_span){(int32_t[]){item, min, max}, REPEAT_WORDS});
}

term term_ahead(grammar_builder *b, term rest, bool wanted)
{
    if (rest == TERM_NOTHING || rest == TERM_ANYTHING)
        return (rest == TERM_ANYTHING) == wanted ? TERM_EMPTY : TERM_NOTHING;
    return put_term(b, wanted ? KIND_OF_AHEAD : KIND_OF_NOT_AHEAD, (word_span){&rest, 1});
}

term term_literal(grammar_builder *b, text_span text)
{
    word_vec parts = {0};
    for (size_t at = 0; at < text.length && !b->failed;) {
        int32_t code = utf8_next(text, &at);
        vec_push(&parts, put_term(b, KIND_OF_CHARS, (word_span){(int32_t[]){code, code}, 2}));
    }
    return term_take_sequence(b, &parts);
}

term term_multiple(grammar_builder *b, const int32_t words[MULTIPLE_WORDS])
{
    return put_term(b, KIND_OF_MULTIPLE, (word_span){words, MULTIPLE_WORDS});
}

term term_both(grammar_builder *b, term one, term other)
{
    return other == TERM_ANYTHING || one == other ? one : term_then(b, term_ahead(b, one, true), other);
}

term term_not(grammar_builder *b, term t)
{
    return term_then(b, term_ahead(b, t, false), TERM_ANYTHING);
}

/* Lets any text stand on one side. Anchors on that side then need no machine. */
static term pad(grammar_builder *b, term t, term anchor)
{
    term_facts facts = term_about(b, t);
    if (t == anchor)
        return TERM_EMPTY;
    if (!facts.needs_machine || (facts.kind != KIND_OF_SEQUENCE && facts.kind != KIND_OF_CHOICE))
        return anchor == TERM_START ? term_then(b, TERM_ANYTHING, t) : term_then(b, t, TERM_ANYTHING);
    word_vec body = term_body(b, t);
    for (size_t i = 0; i < body.count; i++)
        if (facts.kind == KIND_OF_CHOICE || i == (anchor == TERM_START ? 0 : body.count - 1))
            body.items[i] = pad(b, body.items[i], anchor);
    return facts.kind == KIND_OF_CHOICE ? term_take_choice(b, &body) : term_take_sequence(b, &body);
}

term term_search(grammar_builder *b, term pattern)
{
    return pad(b, pad(b, pattern, TERM_START), TERM_END);
}

term term_of_node(grammar_builder *b, grammar_node node)
{
    word_span rule = interner_get(&b->rules, node);
    word_vec body = {0};
    vec_append(&body, rule.words + 1, (uint32_t)rule.count - 1);
    if (rule.words[0] == RULE_CHARS)
        return term_take_chars(b, &body);
    for (size_t i = 0; i < (rule.words[0] == RULE_REPEAT ? 1 : body.count); i++)
        body.items[i] = rule.words[0] == RULE_TEXT
                            ? term_literal(b, (text_span){&(char){(char)body.items[i]}, 1})
                            : term_of_node(b, body.items[i]);
    if (rule.words[0] != RULE_REPEAT)
        return rule.words[0] == RULE_CHOICE ? term_take_choice(b, &body) : term_take_sequence(b, &body);
    term repeat =
        term_repeat(b, body.items[REPEAT_ITEM], rule.words[1 + REPEAT_MIN], rule.words[1 + REPEAT_MAX]);
    vec_free(&body);
    return repeat;
}
