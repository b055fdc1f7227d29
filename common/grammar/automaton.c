#include "grammar/automaton.h"

#include "base/macros.h"
#include "base/random.h"
#include "grammar/charset.h"
#include "grammar/grammar.h"

enum {
    EMPTY_STACK = 0,
    NO_STEP = -1,
    FULL_STATES = 8192,
    FULL_STACKS = 1 << 16,
    FULL_STATE_WORDS = 1 << 19,
    FIRST_SLOTS = 1024,
    STATE_COST = 16,
    FREE_OPTIONS = 8, /* of a choice */
    CHARSET_STEPS_PER_UNIT = 2,
};

/* The top of a stack: a place in a rule. Stacks are interned, so they share their tails, and each has a
 * higher number than its tail. */
typedef struct {
    int32_t rule, at, below;
} frame;

struct stack_entry {
    frame top;
    automaton_state settled; /* the state that this stack alone comes to, once known */
    uint64_t last_pass;
};

static frame frame_of(const automaton *a, int32_t stack)
{
    return a->entries.items[stack].top;
}

static int32_t *slot_of(const automaton *a, frame top)
{
    uint64_t hash =
        random_mix(((uint64_t)top.rule << 32 | (uint32_t)top.below) + a->seed * (uint64_t)(top.at + 1));
    for (;; hash++) {
        int32_t *slot = &a->slots[hash & (a->n_slots - 1)];
        if (*slot == EMPTY_STACK || memcmp(&a->entries.items[*slot].top, &top, sizeof top) == 0)
            return slot;
    }
}

static int32_t stack_of(automaton *a, frame top)
{
    if (2 * a->entries.count > a->n_slots) {
        free(a->slots);
        a->n_slots = MAX(FIRST_SLOTS, 4 * a->n_slots);
        a->slots = xcalloc(a->n_slots, sizeof *a->slots);
        for (int32_t stack = 1; stack < (int32_t)a->entries.count; stack++)
            *slot_of(a, frame_of(a, stack)) = stack;
    }
    int32_t *slot = slot_of(a, top);
    if (*slot == EMPTY_STACK) {
        *slot = (int32_t)a->entries.count;
        vec_push(&a->entries, (struct stack_entry){.top = top});
    }
    return *slot;
}

static const grammar_rule *rule_of(const automaton *a, int32_t id)
{
    return &a->grammar->rules.items[id];
}

/* Makes `stacks` a state. */
static int32_t add_state(automaton *a, int32_t plain_reach)
{
    int32_t state = interner_put(&a->states, word_vec_span(&a->stacks));
    if ((size_t)state == a->rows.count) {
        vec_push(&a->rows, (transition_row){0});
        vec_push(&a->plain_reach, plain_reach);
    }
    return state;
}

void automaton_init(automaton *a, const grammar_rules *grammar)
{
    a->grammar = grammar;
    a->seed = random_id(); /* so that no grammar can be made to collide */
    vec_push(&a->entries, (struct stack_entry){0});
    vec_push(&a->stacks, -1);
    CHECK(add_state(a, 0) == STATE_UNKNOWN);
    a->stacks.count = 0;
    CHECK(add_state(a, 0) == STATE_DEAD);
}

void automaton_free(automaton *a)
{
    vec_free(&a->entries);
    free(a->slots);
    interner_free(&a->states);
    vec_free(&a->rows);
    vec_free(&a->plain_reach);
    vec_free(&a->pending);
    vec_free(&a->stacks);
}

static bool spend(effort *e, int64_t cost)
{
    if ((e->credit -= cost) < 0 && !e->failure)
        e->failure = "the constraint takes too much work to follow";
    return !e->failure;
}

static void visit(automaton *a, int32_t stack)
{
    vec_push(&a->pending, stack);
}

static void enter(automaton *a, int32_t rule, int32_t below)
{
    if (rule_of(a, rule)->possible)
        visit(a, stack_of(a, (frame){rule, 0, below}));
}

/* Returns how many plain characters may surely follow. */
static int32_t expand_repeat(automaton *a, frame top, const int32_t *repeat)
{
    bool endless = repeat[REPEAT_MAX] == GRAMMAR_UNBOUNDED, enough = top.at >= repeat[REPEAT_MIN];
    if (enough)
        visit(a, top.below);
    if (top.at >= repeat[REPEAT_MAX])
        return 0;
    enter(a, repeat[REPEAT_ITEM], stack_of(a, (frame){top.rule, top.at + !(endless && enough), top.below}));
    return rule_of(a, repeat[REPEAT_ITEM])->any_plain ? repeat[REPEAT_MAX] - top.at : 0;
}

/* Keeps a stack that waits for input, and replaces any other by those that it leads to. A long choice is
 * paid for here too, since its options may be impossible, or lie unread under those of the next choice. */
static int32_t expand(automaton *a, int32_t stack, effort *e)
{
    frame top = frame_of(a, stack);
    const grammar_rule *rule = stack == EMPTY_STACK ? NULL : rule_of(a, top.rule);
    automaton_state settled = a->entries.items[stack].settled;
    if (!rule || rule->kind == RULE_CHARS || (rule->kind == RULE_TEXT && rule->body.count)) {
        vec_push(&a->stacks, stack);
    } else if (settled != STATE_UNKNOWN) {
        word_span known = interner_get(&a->states, settled);
        vec_append(&a->pending, known.words, known.count);
        return a->plain_reach.items[settled];
    } else if (rule->kind == RULE_REPEAT) {
        return expand_repeat(a, top, rule->body.words);
    } else if (rule->kind == RULE_CHOICE) {
        for (int i = 0; i < rule->body.count && spend(e, i >= FREE_OPTIONS); i++)
            enter(a, rule->body.words[i], top.below);
    } else if (!rule->body.count) {
        visit(a, top.below);
    } else {
        /* A last part takes its sequence's place, so that recursion on the right needs no stack. */
        bool last = top.at + 1 == rule->body.count;
        enter(a, rule->body.words[top.at],
              last ? top.below : stack_of(a, (frame){top.rule, top.at + 1, top.below}));
    }
    return 0;
}

static int ascending(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

static automaton_state expand_pending(automaton *a, effort *e)
{
    int32_t plain_reach = 0;
    a->pass++;
    a->stacks.count = 0;
    while (a->pending.count && spend(e, 1)) {
        int32_t stack = a->pending.items[--a->pending.count];
        if (a->entries.items[stack].last_pass == a->pass)
            continue;
        a->entries.items[stack].last_pass = a->pass;
        int32_t reach = expand(a, stack, e);
        plain_reach = MAX(plain_reach, reach);
    }
    a->pending.count = 0;
    if (!e->failure && (a->stacks.count > AUTOMATON_MAX_STACKS || a->rows.count > UINT16_MAX))
        e->failure = "the constraint is too ambiguous: the output so far can be read in too many ways";
    if (!a->stacks.count || !spend(e, STATE_COST + (int64_t)a->stacks.count))
        return STATE_DEAD;
    qsort(a->stacks.items, a->stacks.count, sizeof *a->stacks.items, ascending);
    return (automaton_state)add_state(a, plain_reach);
}

static automaton_state settle_alone(automaton *a, int32_t stack, effort *e)
{
    if (a->entries.items[stack].settled != STATE_UNKNOWN)
        return a->entries.items[stack].settled;
    visit(a, stack);
    automaton_state state = expand_pending(a, e);
    if (!e->failure)
        a->entries.items[stack].settled = state;
    return state;
}

/* The state that the pending stacks come to. Most often there is one. */
static automaton_state settle(automaton *a, effort *e)
{
    if (a->pending.count != 1)
        return expand_pending(a, e);
    int32_t stack = a->pending.items[--a->pending.count];
    frame top = frame_of(a, stack);
    /* Each count of a repeat is a new state, but what follows the repeat is worked out once. */
    const grammar_rule *rule = rule_of(a, top.rule);
    if (stack != EMPTY_STACK && rule->kind == RULE_REPEAT && top.at >= rule->body.words[REPEAT_MIN])
        settle_alone(a, top.below, e);
    return settle_alone(a, stack, e);
}

automaton_state automaton_start(automaton *a, effort *e)
{
    enter(a, a->grammar->root, EMPTY_STACK);
    return settle(a, e);
}

/* Moves to place `at` in a text or character, where 0 is past its end. */
static void advance(automaton *a, frame top, int32_t at)
{
    if (at != NO_STEP)
        visit(a, at ? stack_of(a, (frame){top.rule, at, top.below}) : top.below);
}

static int32_t text_step(const grammar_rule *text, int32_t at, int32_t symbol)
{
    return text->body.words[at] != symbol ? NO_STEP : at + 1 < text->body.count ? at + 1 : 0;
}

/* Narrows `alike` to the bytes that this stack takes as it takes `byte`. */
static void take_byte(automaton *a, frame top, int byte, byte_range *alike, effort *e)
{
    const grammar_rule *rule = rule_of(a, top.rule);
    if (rule->kind == RULE_TEXT) {
        int32_t wanted = rule->body.words[top.at];
        if (wanted <= byte)
            alike->first = MAX(alike->first, MIN(wanted + 1, byte));
        if (wanted >= byte)
            alike->last = MIN(alike->last, MAX(wanted - 1, byte));
        advance(a, top, text_step(rule, top.at, byte));
        return;
    }
    int32_t progress = charset_step(rule->body, top.at, byte);
    spend(e, charset_narrow(rule->body, top.at, byte, alike) / CHARSET_STEPS_PER_UNIT);
    advance(a, top, progress == CHARSET_REFUSED ? NO_STEP : progress);
}

automaton_state automaton_explore(automaton *a, automaton_state from, uint8_t byte, effort *e)
{
    word_span stacks = interner_get(&a->states, from);
    byte_range alike = {0, UINT8_MAX};
    for (int i = 0; i < stacks.count && spend(e, 1); i++)
        if (stacks.words[i] != EMPTY_STACK)
            take_byte(a, frame_of(a, stacks.words[i]), byte, &alike, e);
    automaton_state to = settle(a, e);
    automaton_state *next = a->rows.items[from].next;
    if (e->failure)
        return STATE_DEAD;
    for (int other = alike.first; other <= alike.last; other++)
        next[other] = to;
    return to;
}

/* The token that a stack waits for, or a negative number. */
static int32_t awaited_token(const automaton *a, int32_t stack)
{
    frame top = frame_of(a, stack);
    if (stack == EMPTY_STACK || rule_of(a, top.rule)->kind != RULE_TEXT)
        return -1;
    return rule_of(a, top.rule)->body.words[top.at] - FIRST_TOKEN_SYMBOL;
}

automaton_state automaton_step_token(automaton *a, automaton_state from, int32_t token, automaton_state spelt,
                                     effort *e)
{
    word_span stacks = interner_get(&a->states, from);
    for (int i = 0; i < stacks.count; i++) {
        frame top = frame_of(a, stacks.words[i]);
        if (awaited_token(a, stacks.words[i]) == token)
            advance(a, top, text_step(rule_of(a, top.rule), top.at, FIRST_TOKEN_SYMBOL + token));
    }
    if (!a->pending.count)
        return spelt;
    stacks = interner_get(&a->states, spelt);
    vec_append(&a->pending, stacks.words, stacks.count);
    return settle(a, e);
}

void automaton_mark_tokens(const automaton *a, automaton_state state, uint32_t *mask)
{
    word_span stacks = interner_get(&a->states, state);
    for (int i = 0; i < stacks.count; i++) {
        int32_t token = awaited_token(a, stacks.words[i]);
        if (token >= 0)
            mask[token / 32] |= 1u << token % 32;
    }
}

bool automaton_may_end(const automaton *a, automaton_state state)
{
    word_span stacks = interner_get(&a->states, state);
    return stacks.count && stacks.words[0] == EMPTY_STACK;
}

bool automaton_must_end(const automaton *a, automaton_state state)
{
    return automaton_may_end(a, state) && interner_get(&a->states, state).count == 1;
}

bool automaton_is_full(const automaton *a)
{
    return a->rows.count > FULL_STATES || a->entries.count > FULL_STACKS ||
           a->states.words.count > FULL_STATE_WORDS;
}

automaton_state automaton_import(automaton *a, const automaton *other, automaton_state state, effort *e)
{
    word_span stacks = interner_get(&other->states, state);
    int32_t *copies = xcalloc(other->entries.count, sizeof *copies);
    word_vec path = {0};
    for (int i = 0; i < stacks.count; i++) {
        for (int32_t at = stacks.words[i]; at != EMPTY_STACK && !copies[at]; at = frame_of(other, at).below)
            vec_push(&path, at);
        spend(e, (int64_t)path.count);
        while (path.count) {
            int32_t stack = path.items[--path.count];
            frame top = frame_of(other, stack);
            copies[stack] = stack_of(a, (frame){top.rule, top.at, copies[top.below]});
        }
        visit(a, copies[stacks.words[i]]);
    }
    vec_free(&path);
    free(copies);
    automaton_state copy = settle(a, e);
    if (copy != STATE_DEAD)
        a->plain_reach.items[copy] = other->plain_reach.items[state];
    return copy;
}
