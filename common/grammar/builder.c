#include "grammar/builder.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/allowance.h"
#include "base/macros.h"
#include "grammar/terms.h"

enum {
    RULE_FORWARD = N_RULE_KINDS, /* an index into `targets`; written out as a sequence of one */
    MAX_WORK = 4 << 20,
    NS_PER_WORK = 32,
    MAX_DEPTH = 512,
};

grammar_node builder_fail(grammar_builder *b, const char *format, ...)
{
    if (!b->failed) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(b->failure.message, sizeof b->failure.message, format, arguments);
        va_end(arguments);
    }
    b->failed = true;
    return NODE_NOTHING;
}

bool builder_spend(grammar_builder *b, size_t work)
{
    size_t n_words = 1 + b->rules.words.count + b->rules.ends.count;
    b->work += (int64_t)work;
    if (!allowance_spend(work * NS_PER_WORK) || b->work > MAX_WORK ||
        n_words * sizeof(int32_t) > GRAMMAR_MAX_BYTES)
        builder_fail(b,
                     "the constraint is too large: its grammar would exceed %d MiB or take too long to build",
                     GRAMMAR_MAX_BYTES >> 20);
    return !b->failed;
}

bool builder_descend(grammar_builder *b)
{
    if (b->depth == MAX_DEPTH)
        builder_fail(b, "the constraint is nested more than %d levels deep", MAX_DEPTH);
    b->depth += builder_spend(b, 1);
    return !b->failed;
}

grammar_node builder_ascend(grammar_builder *b, grammar_node result)
{
    b->depth--;
    return result;
}

static grammar_node put_rule(grammar_builder *b, int32_t kind, word_span body)
{
    if (!builder_spend(b, 4 + body.count))
        return NODE_NOTHING;
    b->scratch.count = 0;
    vec_push(&b->scratch, kind);
    vec_append(&b->scratch, body.words, body.count);
    return interner_put(&b->rules, word_vec_span(&b->scratch));
}

grammar_node builder_rule(grammar_builder *b, rule_kind kind, word_span body)
{
    if (!body.count)
        return kind == RULE_CHARS || kind == RULE_CHOICE ? NODE_NOTHING : NODE_EMPTY;
    if (body.count == 1 && (kind == RULE_SEQUENCE || kind == RULE_CHOICE))
        return body.words[0];
    return put_rule(b, kind, body);
}

grammar_builder *grammar_begin(const tokenizer *t)
{
    grammar_builder *b = xcalloc(1, sizeof *b);
    b->tokenizer = t;
    CHECK(interner_put(&b->rules, (word_span){&(int32_t){RULE_CHOICE}, 1}) == NODE_NOTHING);
    CHECK(interner_put(&b->rules, (word_span){&(int32_t){RULE_SEQUENCE}, 1}) == NODE_EMPTY);
    terms_begin(b);
    return b;
}

static void write_rules(const grammar_builder *b, grammar_node root, word_vec *out)
{
    vec_push(out, root);
    for (int32_t id = 0; id < interner_count(&b->rules); id++) {
        word_span rule = interner_get(&b->rules, id);
        bool forward = rule.words[0] == RULE_FORWARD;
        vec_push(out, forward ? RULE_SEQUENCE : rule.words[0]);
        vec_push(out, rule.count - 1);
        vec_append(out, forward ? &b->targets.items[rule.words[1]] : rule.words + 1, rule.count - 1);
    }
}

bool grammar_finish(grammar_builder *b, grammar_node root, buf *out, error *err)
{
    word_vec words = {0};
    grammar_rules checked = {0};
    bool ok = builder_spend(b, 0) || FAIL(err, "%s", b->failure.message);
    if (ok) {
        write_rules(b, root, &words);
        ok = grammar_rules_load(&checked, words.items, words.count * sizeof *words.items, INT32_MAX, err);
    }
    if (ok)
        buf_append(out, checked.words, checked.n_bytes);
    grammar_rules_free(&checked);
    vec_free(&words);
    interner_free(&b->rules);
    interner_free(&b->memo_keys);
    vec_free(&b->targets);
    vec_free(&b->scratch);
    interner_free(&b->terms);
    vec_free(&b->term_facts);
    vec_free(&b->memos);
    free(b);
    return ok;
}

grammar_node builder_forward(grammar_builder *b)
{
    int32_t index = (int32_t)b->targets.count;
    vec_push(&b->targets, NODE_NOTHING);
    return put_rule(b, RULE_FORWARD, (word_span){&index, 1});
}

void builder_define(grammar_builder *b, grammar_node forward, grammar_node target)
{
    if (!b->failed)
        b->targets.items[interner_get(&b->rules, forward).words[1]] = target;
}

static grammar_node *memo_of(grammar_builder *b, memo_kind kind, uint64_t first, uint64_t second)
{
    int32_t key[] = {kind, (int32_t)first, (int32_t)(first >> 32), (int32_t)second, (int32_t)(second >> 32)};
    uint64_t id = builder_key(b, (word_span){key, COUNT_OF(key)});
    return &b->memos.items[id];
}

uint64_t builder_key(grammar_builder *b, word_span list)
{
    builder_spend(b, list.count / 2);
    int32_t id = interner_put(&b->memo_keys, list);
    if ((size_t)id == b->memos.count)
        vec_push(&b->memos, NODE_UNSEEN);
    return (uint64_t)id;
}

grammar_node builder_recall(grammar_builder *b, memo_kind kind, uint64_t first, uint64_t second)
{
    return *memo_of(b, kind, first, second);
}

grammar_node builder_remember(grammar_builder *b, memo_kind kind, uint64_t first, uint64_t second,
                              grammar_node node)
{
    return *memo_of(b, kind, first, second) = node;
}

grammar_node builder_range(grammar_builder *b, int32_t first, int32_t last)
{
    return builder_rule(b, RULE_CHARS, (word_span){(int32_t[]){first, last}, first <= last ? 2 : 0});
}

grammar_node builder_take_chars(grammar_builder *b, word_vec *tidy_set)
{
    grammar_node node = builder_rule(b, RULE_CHARS, word_vec_span(tidy_set));
    vec_free(tidy_set);
    return node;
}

/* Leaves out the parts that change nothing. */
static grammar_node take_list(grammar_builder *b, rule_kind kind, word_vec *list)
{
    grammar_node neutral = kind == RULE_CHOICE ? NODE_NOTHING : NODE_EMPTY;
    bool impossible = false;
    int kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        impossible |= kind == RULE_SEQUENCE && list->items[i] == NODE_NOTHING;
        if (list->items[i] != neutral)
            list->items[kept++] = list->items[i];
    }
    grammar_node node = impossible ? NODE_NOTHING : builder_rule(b, kind, (word_span){list->items, kept});
    vec_free(list);
    return node;
}

grammar_node builder_take_choice(grammar_builder *b, word_vec *options)
{
    return take_list(b, RULE_CHOICE, options);
}

grammar_node builder_take_sequence(grammar_builder *b, word_vec *parts)
{
    return take_list(b, RULE_SEQUENCE, parts);
}

grammar_node grammar_sequence(grammar_builder *b, const grammar_node *parts, size_t n_parts)
{
    word_vec list = {0};
    vec_append(&list, parts, n_parts);
    return builder_take_sequence(b, &list);
}

grammar_node grammar_choice(grammar_builder *b, const grammar_node *options, size_t n_options)
{
    word_vec list = {0};
    vec_append(&list, options, n_options);
    return builder_take_choice(b, &list);
}

grammar_node grammar_repeat(grammar_builder *b, grammar_node item, int min, int max)
{
    CHECK(min >= 0);
    if (min > max)
        return NODE_NOTHING;
    if (max == 0 || item == NODE_EMPTY || item == NODE_NOTHING)
        return min ? item : NODE_EMPTY;
    if (min == 1 && max == 1)
        return item;
    return builder_rule(b, RULE_REPEAT, (word_span){(int32_t[]){item, min, max}, REPEAT_WORDS});
}

grammar_node builder_any_order(grammar_builder *b, word_span members, int32_t required, int32_t repeatable,
                               grammar_node separator)
{
    word_vec needed = {0}, body = {0};
    for (int i = 0; i < members.count; i++)
        if (!required || required >> i & 1)
            vec_push(&needed, members.words[i]);
    grammar_node witness = take_list(b, required ? RULE_SEQUENCE : RULE_CHOICE, &needed);
    if (witness == NODE_NOTHING)
        return witness;
    vec_append(&body, ((int32_t[]){witness, separator, required, repeatable}), ORDER_MEMBERS);
    vec_append(&body, members.words, (uint32_t)members.count);
    grammar_node node = builder_rule(b, RULE_ANY_ORDER, word_vec_span(&body));
    vec_free(&body);
    return node;
}
