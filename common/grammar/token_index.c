/* Nearly all tokens are plain text, and inside a string nearly all of those are allowed. They have a trie of
 * their own, and ready-made masks by length, so that such a state walks only the few other tokens. */
#include "grammar/token_index.h"

#include "base/macros.h"
#include "grammar/charset.h"

enum {
    MAX_TOKEN_BYTES = 1024, /* a longer token is never allowed */
    MAX_LISTED_LENGTH = 32, /* in characters */
    NOT_PLAIN = MAX_TOKEN_BYTES + 1,
    NO_TOKEN_HERE = -1,
};

/* In depth-first order. */
typedef struct {
    int32_t token;
    uint32_t end;     /* the node after this one's descendants */
    uint16_t depth;   /* bytes before this one */
    uint16_t longest; /* the most characters in a token from here down, or NOT_PLAIN */
    uint8_t byte;
} trie_node;

typedef VEC(trie_node) trie;

typedef struct {
    int32_t token, original;
} duplicate;

struct token_index {
    int vocab, n_words, longest_plain;
    buf bytes;
    uint32_t *offsets; /* [vocab + 1] */
    trie plain, others;
    VEC(duplicate) duplicates; /* tokens with the same bytes as one in a trie */
    uint32_t *plain_masks;     /* [MAX_LISTED_LENGTH + 2, n_words]: up to each length, then of any */
};

typedef struct {
    text_span text;
    int32_t token;
    int length; /* in characters, counting an unfinished last one; or NOT_PLAIN */
} entry;

static int plain_length(text_span text)
{
    int length = 0;
    int32_t progress = CHARSET_START;
    for (size_t i = 0; i < text.length; i++) {
        length += progress == CHARSET_START;
        if ((progress = charset_step(PLAIN_CHARACTERS, progress, text.data[i])) == CHARSET_REFUSED)
            return NOT_PLAIN;
    }
    return length;
}

static int by_kind_and_bytes(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    int order = (a->length == NOT_PLAIN) - (b->length == NOT_PLAIN);
    if (!order)
        order = memcmp(a->text.data, b->text.data, MIN(a->text.length, b->text.length));
    return order ? order : (int)a->text.length - (int)b->text.length;
}

static void build_trie(token_index *index, trie *t, const entry *sorted, size_t count)
{
    uint32_t path[MAX_TOKEN_BYTES];
    size_t depth = 0;
    for (const entry *e = sorted; e < sorted + count; e++) {
        size_t shared = 0;
        while (shared < MIN(depth, e->text.length) &&
               t->items[path[shared]].byte == (uint8_t)e->text.data[shared])
            shared++;
        if (shared == e->text.length) {
            vec_push(&index->duplicates, (duplicate){e->token, t->items[t->count - 1].token});
            continue;
        }
        for (depth = shared; depth < e->text.length; depth++) {
            path[depth] = (uint32_t)t->count;
            vec_push(t, (trie_node){.token = depth + 1 == e->text.length ? e->token : NO_TOKEN_HERE,
                                    .depth = depth,
                                    .byte = e->text.data[depth]});
        }
        for (size_t i = 0; i < depth; i++) {
            trie_node *node = &t->items[path[i]];
            node->end = (uint32_t)t->count;
            node->longest = MAX(node->longest, e->length);
        }
    }
}

static uint32_t *plain_mask(const token_index *index, int length)
{
    return index->plain_masks + (size_t)MIN(length, MAX_LISTED_LENGTH + 1) * index->n_words;
}

static void list_plain(token_index *index, const entry *entries, size_t count)
{
    size_t n_words = (size_t)(MAX_LISTED_LENGTH + 2) * index->n_words;
    index->plain_masks = xcalloc(n_words, sizeof *index->plain_masks);
    for (const entry *e = entries; e < entries + count; e++) {
        plain_mask(index, e->length)[e->token / 32] |= 1u << e->token % 32;
        index->longest_plain = MAX(index->longest_plain, e->length);
    }
    for (size_t i = index->n_words; i < n_words; i++)
        index->plain_masks[i] |= index->plain_masks[i - index->n_words];
}

token_index *token_index_create(const text_span *tokens, int vocab)
{
    token_index *index = xcalloc(1, sizeof *index);
    index->vocab = vocab;
    index->n_words = CEIL_DIV(vocab, 32);
    index->offsets = xcalloc(vocab + 1, sizeof *index->offsets);
    entry *entries = xcalloc(vocab, sizeof *entries);
    size_t n_entries = 0, n_plain = 0;
    for (int32_t token = 0; token < vocab; token++) {
        if (tokens[token].length && tokens[token].length <= MAX_TOKEN_BYTES) {
            buf_append(&index->bytes, tokens[token].data, tokens[token].length);
            entries[n_entries] = (entry){tokens[token], token, plain_length(tokens[token])};
            n_plain += entries[n_entries++].length != NOT_PLAIN;
        }
        index->offsets[token + 1] = (uint32_t)index->bytes.length;
    }
    qsort(entries, n_entries, sizeof *entries, by_kind_and_bytes);
    build_trie(index, &index->plain, entries, n_plain);
    build_trie(index, &index->others, entries + n_plain, n_entries - n_plain);
    list_plain(index, entries, n_plain);
    free(entries);
    return index;
}

token_index *token_index_of(const tokenizer *t, int vocab)
{
    text_span *tokens = xcalloc(vocab, sizeof *tokens);
    for (int32_t token = 0; token < vocab; token++)
        if (!tokenizer_is_special(t, token))
            tokens[token].data = tokenizer_bytes(t, token, &tokens[token].length);
    token_index *index = token_index_create(tokens, vocab);
    free(tokens);
    return index;
}

void token_index_free(token_index *index)
{
    if (!index)
        return;
    buf_free(&index->bytes);
    free(index->offsets);
    vec_free(&index->plain);
    vec_free(&index->others);
    vec_free(&index->duplicates);
    free(index->plain_masks);
    free(index);
}

int token_index_vocab(const token_index *index)
{
    return index->vocab;
}

text_span token_index_bytes(const token_index *index, int32_t token)
{
    return (text_span){buf_text(&index->bytes) + index->offsets[token],
                       index->offsets[token + 1] - index->offsets[token]};
}

/* Skips tokens of up to `known_length` plain characters. */
static void walk(const trie *t, int known_length, automaton *a, automaton_state start, effort *e,
                 uint32_t *mask)
{
    automaton_state path[MAX_TOKEN_BYTES + 1];
    path[0] = start;
    for (size_t at = 0; at < t->count;) {
        const trie_node *node = &t->items[at];
        automaton_state state =
            node->longest <= known_length ? STATE_DEAD : automaton_step(a, path[node->depth], node->byte, e);
        if (state == STATE_DEAD) {
            at = node->end;
            continue;
        }
        path[node->depth + 1] = state;
        if (node->token != NO_TOKEN_HERE)
            mask[(uint32_t)node->token / 32] |= 1u << (uint32_t)node->token % 32;
        at++;
    }
}

void token_index_match(const token_index *index, automaton *a, automaton_state state, effort *e,
                       uint32_t *mask)
{
    int reach = a->plain_reach.items[state];
    int known_length = reach >= index->longest_plain ? MAX_TOKEN_BYTES : MIN(reach, MAX_LISTED_LENGTH);
    memcpy(mask, plain_mask(index, known_length), index->n_words * sizeof *mask);
    walk(&index->plain, known_length, a, state, e, mask);
    walk(&index->others, 0, a, state, e, mask);
    for (size_t i = 0; i < index->duplicates.count; i++) {
        duplicate twin = index->duplicates.items[i];
        mask[twin.token / 32] |= (mask[twin.original / 32] >> twin.original % 32 & 1) << twin.token % 32;
    }
}
