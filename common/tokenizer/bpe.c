#include "tokenizer/bpe.h"

#include "base/idmap.h"
#include "base/json_field.h"

enum { NO_SYMBOL = -1 };

struct bpe {
    const vocabulary *vocab;
    int32_t byte_tokens[256];
    int32_t unknown_token;
    bool fuse_unknown, ignore_merges;
    int32_t *results; /* what each merge makes, by rank */
    idmap merges;     /* from a pair of tokens to its place in `results` */
};

/* A token in a linked list. One that was merged into its left neighbour has no `next`. */
typedef struct bpe_symbol {
    int32_t token, previous, next;
} symbol;

typedef struct bpe_candidate {
    int32_t rank, left;
} candidate;

static uint64_t pair_key(int32_t left, int32_t right)
{
    return (uint64_t)left << 32 | (uint32_t)right;
}

static text_span span_of(const json_t *string)
{
    return (text_span){json_string_value(string), json_string_length(string)};
}

/* Either "a b" or ["a", "b"]. */
static bool read_pair(const json_t *json, text_span *left, text_span *right)
{
    if (json_is_array(json)) {
        *left = span_of(json_array_get(json, 0));
        *right = span_of(json_array_get(json, 1));
        return json_array_size(json) == 2 && left->data && right->data;
    }
    text_span line = span_of(json);
    const char *space = line.data ? memchr(line.data, ' ', line.length) : NULL;
    if (!space)
        return false;
    *left = (text_span){line.data, space - line.data};
    *right = (text_span){space + 1, line.length - left->length - 1};
    return true;
}

static bool add_merge(bpe *b, size_t rank, const json_t *json, buf *joined, error *err)
{
    if (json_is_string(json) && strncmp(json_string_value(json), "#version", strlen("#version")) == 0)
        return true;
    text_span left, right;
    if (!read_pair(json, &left, &right))
        return FAIL(err, "merges[%zu] is not a pair of tokens", rank);
    buf_truncate(joined, 0);
    buf_append(joined, left.data, left.length);
    buf_append(joined, right.data, right.length);
    int32_t first = vocabulary_find_spelled(b->vocab, left),
            second = vocabulary_find_spelled(b->vocab, right);
    b->results[rank] = vocabulary_find_spelled(b->vocab, (text_span){joined->data, joined->length});
    if (first == NO_TOKEN || second == NO_TOKEN || b->results[rank] == NO_TOKEN)
        return FAIL(err, "merges[%zu] (\"%s\") needs a token that is not in vocab", rank, joined->data);
    idmap_put(&b->merges, pair_key(first, second), &b->results[rank]);
    return true;
}

static bool read_merges(bpe *b, const json_t *list, error *err)
{
    if (!json_is_array(list))
        return FAIL(err, "merges must be a list");
    b->results = xcalloc(json_array_size(list) + 1, sizeof *b->results);
    buf joined = {0};
    bool ok = true;
    for (size_t rank = 0; ok && rank < json_array_size(list); rank++)
        ok = add_merge(b, rank, json_array_get(list, rank), &joined, err);
    buf_free(&joined);
    return ok;
}

static bool check_plain(const json_t *model, error *err)
{
    const char *type = "BPE";
    if (!json_field_text(model, "type", &type, err))
        return false;
    if (strcmp(type, "BPE") != 0)
        return FAIL(err, "%s is not supported: only byte-level BPE is", type);
    if (json_number_value(json_field(model, "dropout")) != 0)
        return FAIL(err, "dropout is not supported");
    if (json_string_length(json_field(model, "continuing_subword_prefix")))
        return FAIL(err, "continuing_subword_prefix is not supported");
    return !json_string_length(json_field(model, "end_of_word_suffix")) ||
           FAIL(err, "end_of_word_suffix is not supported");
}

/* How bytes become tokens, and what happens to those that have none. */
static bool read_alphabet(bpe *b, const json_t *model, error *err)
{
    bool complete = true, byte_fallback = false;
    buf scratch = {0};
    for (int i = 0; i < 256; i++) {
        char byte = (char)i;
        b->byte_tokens[i] = vocabulary_find(b->vocab, (text_span){&byte, 1}, &scratch);
        complete &= b->byte_tokens[i] != NO_TOKEN;
    }
    buf_free(&scratch);

    const char *unknown = "";
    if (!json_field_text(model, "unk_token", &unknown, err) ||
        !json_field_flag(model, "fuse_unk", &b->fuse_unknown, err) ||
        !json_field_flag(model, "byte_fallback", &byte_fallback, err))
        return false;
    b->unknown_token =
        *unknown ? vocabulary_find_spelled(b->vocab, (text_span){unknown, strlen(unknown)}) : NO_TOKEN;
    if (complete)
        return true;
    if (byte_fallback)
        return FAIL(err, "byte_fallback is not supported");
    return !*unknown || b->unknown_token != NO_TOKEN ||
           FAIL(err, "unk_token \"%s\" is not in vocab", unknown);
}

bpe *bpe_load(const json_t *model, vocabulary *vocab, error *err)
{
    bpe *b = xcalloc(1, sizeof *b);
    b->vocab = vocab;
    if (check_plain(model, err) && vocabulary_load(vocab, json_object_get(model, "vocab"), err) &&
        read_alphabet(b, model, err) && json_field_flag(model, "ignore_merges", &b->ignore_merges, err) &&
        read_merges(b, json_field(model, "merges"), err))
        return b;
    error_prefix(err, "model");
    bpe_free(b);
    return NULL;
}

void bpe_free(bpe *b)
{
    if (!b)
        return;
    idmap_free(&b->merges);
    free(b->results);
    free(b);
}

static bool comes_before(candidate a, candidate b)
{
    return a.rank != b.rank ? a.rank < b.rank : a.left < b.left;
}

static void heap_push(bpe_state *state, candidate item)
{
    vec_push(&state->heap, item);
    candidate *heap = state->heap.items;
    size_t at = state->heap.count - 1;
    for (; at && comes_before(item, heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = item;
}

static candidate heap_pop(bpe_state *state)
{
    candidate *heap = state->heap.items;
    size_t count = --state->heap.count, at = 0;
    candidate first = heap[0], last = heap[count];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && comes_before(heap[child + 1], heap[child]);
        if (!comes_before(heap[child], last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

/* The merge of symbol `left` with its right neighbour, as a place in `results`, or NULL. */
static const int32_t *find_merge(const bpe *b, const symbol *symbols, int32_t left)
{
    if (left == NO_SYMBOL || symbols[left].next == NO_SYMBOL)
        return NULL;
    return idmap_get(&b->merges, pair_key(symbols[left].token, symbols[symbols[left].next].token));
}

static void propose(const bpe *b, bpe_state *state, int32_t left)
{
    const int32_t *merge = find_merge(b, state->symbols.items, left);
    if (merge)
        heap_push(state, (candidate){.rank = merge - b->results, .left = left});
}

/* A byte with no token becomes the unknown token or, without one, vanishes. */
static void make_symbols(const bpe *b, text_span piece, bpe_state *state)
{
    state->symbols.count = 0;
    bool after_unknown = false;
    for (size_t i = 0; i < piece.length; i++) {
        int32_t token = b->byte_tokens[(uint8_t)piece.data[i]], at = state->symbols.count;
        bool unknown = token == NO_TOKEN;
        if (unknown && !(after_unknown && b->fuse_unknown))
            token = b->unknown_token;
        after_unknown = unknown;
        if (token != NO_TOKEN)
            vec_push(&state->symbols, (symbol){.token = token, .previous = at - 1, .next = at + 1});
    }
    if (state->symbols.count)
        state->symbols.items[state->symbols.count - 1].next = NO_SYMBOL;
}

static void merge_symbols(const bpe *b, bpe_state *state)
{
    symbol *symbols = state->symbols.items;
    for (size_t i = 0; i < state->symbols.count; i++)
        propose(b, state, i);
    while (state->heap.count) {
        candidate best = heap_pop(state);
        const int32_t *merge = find_merge(b, symbols, best.left);
        if (!merge || *merge != b->results[best.rank])
            continue; /* an earlier merge took one of the two */
        symbol *left = &symbols[best.left], *right = &symbols[left->next];
        left->token = *merge;
        left->next = right->next;
        right->next = NO_SYMBOL;
        if (left->next != NO_SYMBOL)
            symbols[left->next].previous = best.left;
        propose(b, state, left->previous);
        propose(b, state, best.left);
    }
}

void bpe_encode(const bpe *b, text_span piece, bpe_state *state, token_vec *ids)
{
    int32_t whole = b->ignore_merges ? vocabulary_find(b->vocab, piece, &state->spelling) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        vec_push(ids, whole);
        return;
    }
    make_symbols(b, piece, state);
    if (!state->symbols.count)
        return;
    merge_symbols(b, state);
    for (int32_t at = 0; at != NO_SYMBOL; at = state->symbols.items[at].next)
        vec_push(ids, state->symbols.items[at].token);
}

void bpe_state_free(bpe_state *state)
{
    vec_free(&state->symbols);
    vec_free(&state->heap);
    buf_free(&state->spelling);
}
