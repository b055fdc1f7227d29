#include "grammar/stacks.h"

#include "base/macros.h"
#include "base/random.h"
#include "grammar/grammar.h"

enum { FIRST_SLOTS = 1024 };

void stack_table_init(stack_table *t, const grammar_rules *grammar)
{
    t->grammar = grammar;
    t->seed = random_id(); /* so that no grammar can be made to collide */
    vec_push(&t->entries, (stack_entry){0});
}

void stack_table_free(stack_table *t)
{
    vec_free(&t->entries);
    vec_free(&t->by_shape);
    free(t->slots);
}

static int32_t *slot_of(const stack_table *t, frame top)
{
    uint64_t hash =
        random_mix(((uint64_t)top.rule << 32 | (uint32_t)top.below) + t->seed * ((uint64_t)top.at + 1));
    for (;; hash++) {
        int32_t *slot = &t->slots[hash & (t->n_slots - 1)];
        if (*slot == EMPTY_STACK || memcmp(&t->entries.items[*slot].top, &top, sizeof top) == 0)
            return slot;
    }
}

/* 1 if a higher count here allows all that a lower one does, -1 if the reverse, and 0 if neither. */
static int better_count(const stack_table *t, frame top)
{
    const grammar_rule *rule = &t->grammar->rules.items[top.rule];
    if (rule->kind != RULE_REPEAT)
        return 0;
    if (rule->body.words[REPEAT_MAX] == GRAMMAR_UNBOUNDED)
        return rule->body.words[REPEAT_MIN] > 1;
    return top.at >= rule->body.words[REPEAT_MIN] ? -1 : 0;
}

static uint32_t shape_of(const stack_table *t, frame top)
{
    uint32_t below = t->entries.items[top.below].shape;
    bool counts = better_count(t, top);
    uint64_t place = (uint64_t)top.rule << 32 | (uint32_t)(counts ? -1 : top.at);
    return below || counts ? (uint32_t)random_mix(place + RANDOM_STRIDE * below) | 1 : 0;
}

int32_t stack_of(stack_table *t, frame top)
{
    if (2 * t->entries.count > t->n_slots) {
        free(t->slots);
        t->n_slots = MAX(FIRST_SLOTS, 4 * t->n_slots);
        t->slots = xcalloc(t->n_slots, sizeof *t->slots);
        for (int32_t stack = 1; stack < (int32_t)t->entries.count; stack++)
            *slot_of(t, stack_top(t, stack)) = stack;
    }
    int32_t *slot = slot_of(t, top);
    if (*slot == EMPTY_STACK) {
        stack_entry entry = {
            .top = top, .depth = t->entries.items[top.below].depth + 1, .shape = shape_of(t, top)};
        *slot = (int32_t)t->entries.count;
        vec_push(&t->entries, entry);
    }
    return *slot;
}

/* A total order, by the first frames from the top that differ. */
static bool ranks_above(const stack_table *t, int32_t left, int32_t right)
{
    while (left != right && left != EMPTY_STACK && right != EMPTY_STACK) {
        frame a = stack_top(t, left), b = stack_top(t, right);
        if (a.rule != b.rule)
            return a.rule < b.rule;
        if (a.at != b.at)
            return better_count(t, a) > 0 ? a.at > b.at : a.at < b.at;
        left = a.below;
        right = b.below;
    }
    return left != EMPTY_STACK && right == EMPTY_STACK;
}

static bool subsumes(const stack_table *t, int32_t left, int32_t right)
{
    while (left != right && left != EMPTY_STACK && right != EMPTY_STACK) {
        frame a = stack_top(t, left), b = stack_top(t, right);
        if (a.rule != b.rule || (a.at != b.at && better_count(t, a) != (a.at > b.at ? 1 : -1)))
            return false;
        left = a.below;
        right = b.below;
    }
    return left == right;
}

/* Keeps the best of some stacks with one shape, and those that it does not subsume. */
static int64_t prune_alike(const stack_table *t, const uint64_t *alike, size_t count, word_vec *kept)
{
    int32_t best = (int32_t)alike[0];
    int64_t work = 0;
    for (size_t i = 1; i < count; i++)
        if (ranks_above(t, (int32_t)alike[i], best))
            best = (int32_t)alike[i];
    for (size_t i = 0; i < count; i++) {
        int32_t stack = (int32_t)alike[i];
        work += stack == best ? 0 : t->entries.items[stack].depth;
        if (stack == best || !subsumes(t, best, stack))
            vec_push(kept, stack);
    }
    return work;
}

static int ascending(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

int64_t stacks_prune(stack_table *t, word_vec *stacks)
{
    size_t n_kept = 0;
    t->by_shape.count = 0;
    for (size_t i = 0; i < stacks->count; i++) {
        uint64_t shape = t->entries.items[stacks->items[i]].shape;
        if (shape)
            vec_push(&t->by_shape, shape << 32 | (uint32_t)stacks->items[i]);
        else
            stacks->items[n_kept++] = stacks->items[i];
    }
    stacks->count = n_kept;
    const uint64_t *sorted = t->by_shape.items;
    size_t count = t->by_shape.count;
    int64_t work = 0;
    if (count)
        qsort(t->by_shape.items, count, sizeof *sorted, ascending);
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && sorted[end] >> 32 == sorted[first] >> 32)
            end++;
        work += prune_alike(t, sorted + first, end - first, stacks);
    }
    return work;
}

void stacks_import(stack_table *t, const stack_table *other, word_span stacks, word_vec *out)
{
    int32_t *copies = xcalloc(other->entries.count, sizeof *copies);
    word_vec path = {0};
    for (int i = 0; i < stacks.count; i++) {
        for (int32_t at = stacks.words[i]; at != EMPTY_STACK && !copies[at]; at = stack_top(other, at).below)
            vec_push(&path, at);
        while (path.count) {
            int32_t stack = path.items[--path.count];
            frame top = stack_top(other, stack);
            copies[stack] = stack_of(t, (frame){top.rule, top.at, copies[top.below]});
        }
        vec_push(out, copies[stacks.words[i]]);
    }
    vec_free(&path);
    free(copies);
}
