/* Terms as rules. One that rules can express is copied; any other is made a DFA, and becomes a RULE_MACHINE.
 */
#include "base/macros.h"
#include "grammar/terms.h"

enum { MAX_STATES = 1 << 14, NEVER = INT32_MAX };

static grammar_node take_character(grammar_builder *b, word_vec *set, spelling how)
{
    if (how == SPELT_BARE)
        return builder_take_chars(b, set);
    word_span any = interner_get(&b->terms, TERM_ANY_CHARACTER);
    if (!word_span_equal(word_vec_span(set), (word_span){any.words + 1, any.count - 1}))
        return syntax_take_character(b, set);
    vec_free(set);
    return syntax_any_character(b);
}

static grammar_node copy_term(grammar_builder *b, term t, spelling how)
{
    grammar_node node = builder_recall(b, MEMO_TERM, t, how);
    if (node != NODE_UNSEEN)
        return node;
    term_kind kind = term_about(b, t).kind;
    word_vec body = term_body(b, t);
    if (kind == KIND_OF_CHARS) {
        node = take_character(b, &body, how);
    } else if (kind == KIND_OF_REPEAT) {
        /* Empty rounds need not be counted up to the least number. */
        int min = term_about(b, t).length.min ? body.items[REPEAT_MIN] : 0;
        node = grammar_repeat(b, copy_term(b, body.items[REPEAT_ITEM], how), min, body.items[REPEAT_MAX]);
        vec_free(&body);
    } else {
        for (size_t i = 0; i < body.count; i++)
            body.items[i] = copy_term(b, body.items[i], how);
        node = kind == KIND_OF_CHOICE ? builder_take_choice(b, &body) : builder_take_sequence(b, &body);
    }
    return builder_remember(b, MEMO_TERM, t, how, node);
}

typedef struct {
    grammar_builder *b;
    VEC(word_vec) classes; /* sets of characters that the term cannot tell apart (minterms) */
    interner states;       /* each is a term, and whether it is the first */
    word_vec targets;      /* by state and class; -1 where the text cannot go on */
    word_vec nearest;      /* by state: the fewest characters to an end, or NEVER */
} machine;

static void find_sets(grammar_builder *b, term t, interner *seen, word_vec *sets)
{
    int32_t n_seen = interner_count(seen);
    if (interner_put(seen, (word_span){&t, 1}) < n_seen)
        return;
    term_kind kind = term_about(b, t).kind;
    word_vec body = term_body(b, t);
    if (kind == KIND_OF_CHARS)
        vec_push(sets, t);
    else if (kind == KIND_OF_MULTIPLE)
        for (const char *symbol = "-.0123456789"; *symbol; symbol++)
            find_sets(b, term_literal(b, (text_span){symbol, 1}), seen, sets);
    else
        for (size_t i = 0; i < (kind == KIND_OF_REPEAT ? 1 : body.count); i++)
            find_sets(b, body.items[i], seen, sets);
    vec_free(&body);
}

static void find_classes(machine *m, term t)
{
    grammar_builder *b = m->b;
    interner seen = {0}, signatures = {0};
    word_vec sets = {0}, bounds = {0}, holding = {0};
    find_sets(b, TERM_ANY_CHARACTER, &seen, &sets);
    find_sets(b, t, &seen, &sets);
    for (size_t i = 0; i < sets.count; i++) {
        word_span words = interner_get(&b->terms, sets.items[i]);
        for (int at = 1; at < words.count; at++)
            vec_push(&bounds, words.words[at] + (at % 2 == 0));
    }
    word_vec_sort_unique(&bounds);
    for (size_t at = 0; at + 1 < bounds.count && builder_spend(b, sets.count); at++) {
        holding.count = 0;
        for (size_t i = 0; i < sets.count; i++)
            if (term_after(b, sets.items[i], bounds.items[at], false) == TERM_EMPTY)
                vec_push(&holding, sets.items[i]);
        if (!holding.count)
            continue; /* surrogates */
        size_t index = (size_t)interner_put(&signatures, word_vec_span(&holding));
        if (index == m->classes.count)
            vec_push(&m->classes, (word_vec){0});
        charset_add(&m->classes.items[index], bounds.items[at], bounds.items[at + 1] - 1);
    }
    interner_free(&seen);
    interner_free(&signatures);
    vec_free(&sets);
    vec_free(&bounds);
    vec_free(&holding);
}

/* Breadth first, and no further than the longest text. */
static void find_states(machine *m, term root, int longest)
{
    grammar_builder *b = m->b;
    interner_put(&m->states, (word_span){(int32_t[]){root, true}, 2});
    for (int32_t state = 0, depth = 0, depth_end = 1; state < interner_count(&m->states); state++) {
        if (state == depth_end) {
            depth++;
            depth_end = interner_count(&m->states);
        }
        if (!builder_spend(b, state < MAX_STATES ? m->classes.count : INT32_MAX))
            return;
        term t = interner_get(&m->states, state).words[0];
        vec_push(&m->nearest, term_may_end(b, t, !state) ? 0 : NEVER);
        for (size_t i = 0; i < m->classes.count; i++) {
            term next =
                depth < longest ? term_after(b, t, m->classes.items[i].items[0], !state) : TERM_NOTHING;
            vec_push(&m->targets, next == TERM_NOTHING
                                      ? -1
                                      : interner_put(&m->states, (word_span){(int32_t[]){next, false}, 2}));
        }
    }
}

/* Edges mostly lead to later states, so a few passes from the back settle it. */
static void find_nearest_ends(machine *m)
{
    int32_t *nearest = m->nearest.items;
    for (bool changed = true; changed && builder_spend(m->b, m->targets.count / 16);) {
        changed = false;
        for (size_t i = m->targets.count; i-- > 0;) {
            int32_t from = (int32_t)(i / m->classes.count), to = m->targets.items[i];
            if (to >= 0 && nearest[to] < nearest[from] - 1) {
                nearest[from] = nearest[to] + 1;
                changed = true;
            }
        }
    }
}

static void add_edges(machine *m, int32_t from, spelling how, word_vec *rule)
{
    int32_t *targets = m->targets.items + from * m->classes.count;
    if (!m->nearest.items[from])
        vec_append(rule, ((int32_t[]){from, NODE_EMPTY, MACHINE_EXIT, 0}), EDGE_WORDS);
    for (size_t i = 0; i < m->classes.count; i++) {
        int32_t to = targets[i];
        if (to < 0 || m->nearest.items[to] == NEVER)
            continue;
        word_vec set = {0};
        for (size_t other = i; other < m->classes.count; other++) {
            if (targets[other] == to) {
                vec_append(&set, m->classes.items[other].items, m->classes.items[other].count);
                targets[other] = -1;
            }
        }
        charset_tidy(&set);
        grammar_node character = copy_term(m->b, term_take_chars(m->b, &set), how);
        vec_append(rule, ((int32_t[]){from, character, to, 1 + m->nearest.items[to]}), EDGE_WORDS);
    }
}

static grammar_node build_machine(grammar_builder *b, term t, int longest, spelling how)
{
    machine m = {.b = b};
    word_vec rule = {0};
    find_classes(&m, t);
    find_states(&m, t, longest);
    find_nearest_ends(&m);
    int32_t n_states = (int32_t)m.nearest.count;
    if (!b->failed && m.nearest.items[0] != NEVER && m.nearest.items[0] <= longest) {
        vec_push(&rule, n_states);
        vec_push(&rule, longest == GRAMMAR_UNBOUNDED ? longest : MIN(longest, INT32_MAX / n_states - 1));
        for (int32_t state = 0; state < n_states; state++)
            add_edges(&m, state, how, &rule);
    }
    grammar_node node = rule.count ? builder_rule(b, RULE_MACHINE, word_vec_span(&rule)) : NODE_NOTHING;
    for (size_t i = 0; i < m.classes.count; i++)
        vec_free(&m.classes.items[i]);
    vec_free(&m.classes);
    interner_free(&m.states);
    vec_free(&m.targets);
    vec_free(&m.nearest);
    vec_free(&rule);
    return node;
}

grammar_node term_grammar(grammar_builder *b, term t, count_range length, spelling how)
{
    if (t == TERM_ANYTHING)
        return copy_term(b, term_repeat(b, TERM_ANY_CHARACTER, length.min, length.max), how);
    term_facts facts = term_about(b, t);
    if (facts.length.min < length.min)
        t = term_both(b, term_repeat(b, TERM_ANY_CHARACTER, length.min, GRAMMAR_UNBOUNDED), t);
    int longest = facts.length.max <= length.max ? GRAMMAR_UNBOUNDED : length.max;
    if (!term_about(b, t).needs_machine && longest == GRAMMAR_UNBOUNDED)
        return copy_term(b, t, how);
    uint64_t variant = (uint64_t)longest << 1 | how;
    grammar_node known = builder_recall(b, MEMO_MACHINE, t, variant);
    return known != NODE_UNSEEN
               ? known
               : builder_remember(b, MEMO_MACHINE, t, variant, build_machine(b, t, longest, how));
}
