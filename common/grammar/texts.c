/* Fixed texts, lists of them, and free text up to a terminator. */
#include "base/macros.h"
#include "grammar/builder.h"

enum { MAX_TERMINATOR_BYTES = 128 };

static void add_bytes(word_vec *symbols, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        vec_push(symbols, (uint8_t)text[i]);
}

static grammar_node take_symbols(grammar_builder *b, word_vec *symbols)
{
    grammar_node node = builder_rule(b, RULE_TEXT, word_vec_span(symbols));
    vec_free(symbols);
    return node;
}

grammar_node grammar_literal(grammar_builder *b, const char *text, size_t length)
{
    word_vec symbols = {0};
    if (builder_spend(b, length))
        add_bytes(&symbols, text, length);
    return take_symbols(b, &symbols);
}

grammar_node grammar_markup(grammar_builder *b, const char *text)
{
    const char *end = text + strlen(text);
    token_vec ids = {0};
    word_vec symbols = {0};
    error err;
    if (!builder_spend(b, end - text))
        return NODE_NOTHING;
    if (b->tokenizer && !tokenizer_encode(b->tokenizer, text, end - text, false, &ids, &err))
        builder_fail(b, "%s", err.message);
    for (size_t i = 0; i < ids.count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(b->tokenizer, ids.items[i], &length);
        const char *found =
            tokenizer_is_added(b->tokenizer, ids.items[i]) ? memmem(text, end - text, bytes, length) : NULL;
        if (found) {
            add_bytes(&symbols, text, found - text);
            vec_push(&symbols, FIRST_TOKEN_SYMBOL + ids.items[i]);
            text = found + length;
        }
    }
    add_bytes(&symbols, text, end - text);
    vec_free(&ids);
    return take_symbols(b, &symbols);
}

static int by_bytes(const void *left, const void *right)
{
    const text_span *a = left, *b = right;
    int order = memcmp(a->data, b->data, MIN(a->length, b->length));
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

void text_list_sort(text_list *texts)
{
    if (texts->count)
        qsort(texts->items, texts->count, sizeof *texts->items, by_bytes);
}

/* The rest of some sorted texts whose first `start` bytes agree. */
static grammar_node choose_rest(grammar_builder *b, const text_span *texts, size_t count, size_t start)
{
    if (!builder_spend(b, count) || !builder_descend(b))
        return NODE_NOTHING;
    const text_span *last = &texts[count - 1];
    size_t fork = start;
    while (fork < texts->length && texts->data[fork] == last->data[fork])
        fork++;
    word_vec options = {0};
    for (size_t first = 0, end = 1; first < count; first = end++) {
        bool done = texts[first].length == fork;
        while (end < count &&
               (done ? texts[end].length == fork : texts[end].data[fork] == texts[first].data[fork]))
            end++;
        grammar_node option = done ? NODE_EMPTY : choose_rest(b, texts + first, end - first, fork);
        vec_push(&options, option);
    }
    grammar_node shared = grammar_literal(b, texts->data + start, fork - start);
    return builder_ascend(b, GRAMMAR_SEQUENCE(b, shared, builder_take_choice(b, &options)));
}

grammar_node builder_take_texts(grammar_builder *b, text_list *texts)
{
    grammar_node node = NODE_NOTHING;
    if (texts->count && builder_spend(b, 8 * texts->count)) {
        text_list_sort(texts);
        node = choose_rest(b, texts->items, texts->count, 0);
    }
    vec_free(texts);
    return node;
}

grammar_node grammar_string_choice(grammar_builder *b, const json_t *strings)
{
    text_list texts = {0};
    for (size_t i = 0; i < json_array_size(strings); i++) {
        const json_t *text = json_array_get(strings, i);
        if (json_is_string(text))
            vec_push(&texts, (text_span){json_string_value(text), json_string_length(text)});
    }
    if (!texts.count || texts.count != json_array_size(strings))
        builder_fail(b, "the choice must be a list of one or more strings");
    return builder_take_texts(b, &texts);
}

/* A search for a terminator. Its state is how many of the terminator's characters the text ends with. */
typedef struct {
    int32_t codes[MAX_TERMINATOR_BYTES];
    grammar_node rest[MAX_TERMINATOR_BYTES]; /* the text that may follow in each state */
    int length;
    bool terminated; /* else the text may stop anywhere */
} search;

static int next_state(const search *s, int state, int32_t code)
{
    for (int kept = state; kept >= 0; kept--)
        if (s->codes[kept] == code && memcmp(s->codes, s->codes + state - kept, kept * sizeof code) == 0)
            return kept + 1;
    return 0;
}

/* A terminator that overlaps itself could complete an earlier occurrence. */
static bool may_terminate(const search *s, int state)
{
    for (int i = 0; i + 1 < s->length && state < s->length; i++)
        state = next_state(s, state, s->codes[i]);
    return state < s->length;
}

static grammar_node text_from_state(grammar_builder *b, const search *s, int state)
{
    word_vec others = {0}, options = {0};
    charset_negate(&others);
    for (int i = 0; i <= state; i++) {
        int32_t code = s->codes[i];
        int next = next_state(s, state, code);
        if (next != i + 1)
            continue;
        charset_remove(&others, code, code);
        if (next < s->length)
            vec_push(&options, GRAMMAR_SEQUENCE(b, builder_range(b, code, code), s->rest[next]));
    }
    if (!s->terminated || may_terminate(s, state))
        vec_push(&options, NODE_EMPTY);
    grammar_node other = builder_take_chars(b, &others);
    if (state == 0)
        return GRAMMAR_SEQUENCE(b, builder_any_number(b, other), builder_take_choice(b, &options));
    vec_push(&options, GRAMMAR_SEQUENCE(b, other, s->rest[0]));
    return builder_take_choice(b, &options);
}

static grammar_node text_before(grammar_builder *b, const char *terminator, bool terminated)
{
    text_span text = {terminator, strlen(terminator)};
    if (!text.length || text.length > MAX_TERMINATOR_BYTES || !utf8_is_valid(text))
        return builder_fail(b, "a terminator must be 1 to %d bytes of UTF-8", MAX_TERMINATOR_BYTES);
    grammar_node key = builder_text(b, terminator);
    grammar_node known = builder_recall(b, MEMO_TERMINATOR, key, terminated);
    if (known != NODE_UNSEEN)
        return known;
    search s = {.terminated = terminated};
    for (size_t at = 0; at < text.length; s.length++) {
        s.codes[s.length] = utf8_next(text, &at);
        s.rest[s.length] = builder_forward(b);
    }
    for (int state = 0; state < s.length; state++)
        builder_define(b, s.rest[state], text_from_state(b, &s, state));
    return builder_remember(b, MEMO_TERMINATOR, key, terminated, s.rest[0]);
}

grammar_node grammar_text_until(grammar_builder *b, const char *terminator)
{
    return GRAMMAR_SEQUENCE(b, text_before(b, terminator, true), grammar_markup(b, terminator));
}

grammar_node grammar_text_without(grammar_builder *b, const char *banned)
{
    return text_before(b, banned, false);
}

grammar_node grammar_token_choice(grammar_builder *b, const int32_t *tokens, size_t n_tokens)
{
    word_vec options = {0};
    for (size_t i = 0; i < n_tokens; i++)
        vec_push(&options,
                 builder_rule(b, RULE_TEXT, (word_span){&(int32_t){FIRST_TOKEN_SYMBOL + tokens[i]}, 1}));
    return builder_take_choice(b, &options);
}
