#include "grammar/rules.h"

#include "grammar/charset.h"
#include "grammar/grammar.h"

static word_span parts_of(const grammar_rule *rule)
{
    if (rule->kind == RULE_TEXT || rule->kind == RULE_CHARS || rule->kind == RULE_MACHINE)
        return (word_span){0};
    bool only_first = rule->kind == RULE_REPEAT || rule->kind == RULE_ANY_ORDER;
    return (word_span){rule->body.words, only_first ? 1 : rule->body.count};
}

static bool split_rules(grammar_rules *g)
{
    size_t n_words = g->n_bytes / sizeof *g->words;
    for (size_t at = 1; at < n_words;) {
        const int32_t *head = g->words + at;
        if (n_words - at < 2 || (uint32_t)head[0] >= N_RULE_KINDS || (uint32_t)head[1] > n_words - at - 2)
            return false;
        vec_push(&g->rules, (grammar_rule){.kind = (rule_kind)head[0], .body = {head + 2, head[1]}});
        at += 2 + head[1];
    }
    return true;
}

static bool all_below(word_span list, int64_t bound)
{
    for (int i = 0; i < list.count; i++)
        if (list.words[i] < 0 || list.words[i] >= bound)
            return false;
    return true;
}

static bool machine_is_sound(const grammar_rules *g, word_span body)
{
    if (body.count < MACHINE_EDGES || (body.count - MACHINE_EDGES) % EDGE_WORDS)
        return false;
    int32_t n_states = body.words[MACHINE_STATES], longest = body.words[MACHINE_LONGEST];
    if (n_states < 1 || longest < 0 || (longest != GRAMMAR_UNBOUNDED && longest >= INT32_MAX / n_states))
        return false;
    for (const int32_t *edge = body.words + MACHINE_EDGES; edge < body.words + body.count; edge += EDGE_WORDS)
        if ((uint32_t)edge[EDGE_RULE] >= g->rules.count || edge[EDGE_TO] < MACHINE_EXIT ||
            edge[EDGE_TO] >= n_states || edge[EDGE_LEAST] < (edge[EDGE_TO] != MACHINE_EXIT))
            return false;
    return true;
}

static bool order_is_sound(const grammar_rules *g, word_span body)
{
    int n_members = body.count - ORDER_MEMBERS;
    return n_members >= 1 && n_members <= MAX_ORDER_MEMBERS &&
           all_below((word_span){body.words, ORDER_REQUIRED}, (int64_t)g->rules.count) &&
           all_below((word_span){body.words + ORDER_MEMBERS, n_members}, (int64_t)g->rules.count);
}

static bool is_sound(const grammar_rules *g, const grammar_rule *rule, int vocab)
{
    const int32_t *words = rule->body.words;
    if (rule->kind == RULE_TEXT)
        return all_below(rule->body, (int64_t)FIRST_TOKEN_SYMBOL + vocab);
    if (rule->kind == RULE_CHARS)
        return charset_is_tidy(rule->body);
    if (rule->kind == RULE_MACHINE)
        return machine_is_sound(g, rule->body);
    if (rule->kind == RULE_ANY_ORDER)
        return order_is_sound(g, rule->body);
    if (rule->kind == RULE_REPEAT &&
        (rule->body.count != REPEAT_WORDS || words[REPEAT_MIN] < 0 || words[REPEAT_MIN] > words[REPEAT_MAX]))
        return false;
    return all_below(parts_of(rule), (int64_t)g->rules.count);
}

/* How many of its parts must be possible for the rule to be. */
static int parts_needed(const grammar_rule *rule)
{
    switch (rule->kind) {
    case RULE_CHARS:
        return rule->body.count == 0;
    case RULE_SEQUENCE:
        return rule->body.count;
    case RULE_CHOICE:
    case RULE_ANY_ORDER:
        return 1;
    case RULE_REPEAT:
        return rule->body.words[REPEAT_MIN] > 0;
    default:
        return 0;
    }
}

/* A matcher that entered an impossible rule, such as a recursion with no way out, could never finish. */
static void mark_possible(grammar_rules *g)
{
    typedef struct {
        int32_t user, next;
    } use;
    struct {
        int32_t n_needed, first_use;
    } *facts = xcalloc(g->rules.count, sizeof *facts);
    VEC(use) uses = {0};
    word_vec found = {0};
    vec_push(&uses, (use){0});
    for (int32_t id = 0; id < (int32_t)g->rules.count; id++) {
        word_span parts = parts_of(&g->rules.items[id]);
        for (int i = 0; i < parts.count; i++) {
            vec_push(&uses, (use){id, facts[parts.words[i]].first_use});
            facts[parts.words[i]].first_use = (int32_t)uses.count - 1;
        }
        if (!(facts[id].n_needed = parts_needed(&g->rules.items[id])))
            vec_push(&found, id);
    }
    while (found.count) {
        int32_t id = found.items[--found.count];
        g->rules.items[id].possible = true;
        for (int32_t at = facts[id].first_use; at; at = uses.items[at].next)
            if (--facts[uses.items[at].user].n_needed == 0)
                vec_push(&found, uses.items[at].user);
    }
    vec_free(&found);
    vec_free(&uses);
    free(facts);
}

static void mark_plain(grammar_rules *g)
{
    for (size_t id = 0; id < g->rules.count; id++) {
        grammar_rule *rule = &g->rules.items[id];
        rule->any_plain = rule->kind == RULE_CHARS && charset_includes(rule->body, PLAIN_CHARACTERS);
        for (int i = 0; rule->kind == RULE_CHOICE && i < rule->body.count; i++)
            rule->any_plain |= g->rules.items[rule->body.words[i]].any_plain;
    }
}

bool grammar_rules_load(grammar_rules *g, const void *bytes, size_t n_bytes, int vocab, error *err)
{
    if (!n_bytes || n_bytes > GRAMMAR_MAX_BYTES || n_bytes % sizeof *g->words)
        return FAIL(err, "the grammar is malformed: it has %zu bytes", n_bytes);
    g->words = xmemdup(bytes, n_bytes);
    g->n_bytes = n_bytes;
    g->root = g->words[0];
    if (!split_rules(g) || g->root < 0 || (size_t)g->root >= g->rules.count)
        return FAIL(err, "the grammar is malformed");
    for (size_t id = 0; id < g->rules.count; id++)
        if (!is_sound(g, &g->rules.items[id], vocab))
            return FAIL(err, "the grammar's rule %zu is malformed", id);
    mark_possible(g);
    mark_plain(g);
    return g->rules.items[g->root].possible ||
           FAIL(err, "no output that can be written satisfies the constraint");
}

void grammar_rules_free(grammar_rules *g)
{
    free(g->words);
    vec_free(&g->rules);
}
