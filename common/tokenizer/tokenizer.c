#include "tokenizer/tokenizer.h"

#include "base/allowance.h"
#include "base/file.h"
#include "base/guard.h"
#include "base/macros.h"
#include "tokenizer/added.h"
#include "tokenizer/bpe.h"
#include "tokenizer/component.h"
#include "tokenizer/splitter.h"

enum {
    MAX_TEXT_BYTES = 128 << 20, /* NFKC can make a text eleven times as long */
    MAX_ADDED_TOKEN_BYTES = 1024,
};

/* What a byte costs: any, and one in a long piece, whose symbols and heap outgrow the caches. */
enum { NS_PER_BYTE = 64, LONG_PIECE_BYTES = 4096, LONG_NS_PER_BYTE = 256, LONG_MEMORY_PER_BYTE = 32 };

static const char OVER_ALLOWANCE[] = "the text is too costly to tokenize";

struct tokenizer {
    vocabulary vocab;
    bpe *merges;
    splitter *splits;
    bool normalizes;
    normal_form form;
    added_set added_raw, added_normalized; /* matched before and after normalising */
    bool has_template;
    token_vec prefix, suffix;
};

static text_span normalize(const tokenizer *t, text_span text, buf *storage)
{
    return t->normalizes ? unicode_normalize(text, t->form, storage) : text;
}

/* Several forms in a row come to one: the last says whether to compose, and compatibility cannot be undone.
 */
static bool read_normalizer(void *self, const char *type, const json_t *json, error *err)
{
    (void)json;
    static const char *const names[] = {"NFD", "NFC", "NFKD", "NFKC"};
    tokenizer *t = self;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(type, names[i]) == 0) {
            t->normalizes = true;
            t->form.compatibility |= strchr(type, 'K') != NULL;
            t->form.composed = strchr(type, 'C') != NULL;
            return true;
        }
    }
    return component_refuse(type, err);
}

static bool read_decoder(void *self, const char *type, const json_t *json, error *err)
{
    (void)self, (void)json;
    return strcmp(type, "ByteLevel") == 0 || component_refuse(type, err);
}

static bool append_template_ids(const tokenizer *t, const json_t *json, const json_t *item, token_vec *out,
                                error *err)
{
    const char *name = json_string_value(json_field(json_field(item, "SpecialToken"), "id"));
    const json_t *ids = json_field(json_field(json_field(json, "special_tokens"), name), "ids");
    if (!json_is_array(ids))
        return FAIL(err, "special_tokens has no ids for \"%s\"", name ? name : "");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int id;
        if (!json_to_int(json_array_get(ids, i), 0, tokenizer_size(t) - 1, &id))
            return FAIL(err, "an id of \"%s\" is not in the vocabulary", name);
        vec_push(out, id);
    }
    return true;
}

static bool read_post_processor(void *self, const char *type, const json_t *json, error *err)
{
    tokenizer *t = self;
    if (strcmp(type, "ByteLevel") == 0) /* changes offsets only */
        return true;
    if (strcmp(type, "TemplateProcessing") != 0)
        return component_refuse(type, err);
    if (t->has_template)
        return component_refuse("a second TemplateProcessing", err);
    t->has_template = true;
    const json_t *items = json_field(json, "single");
    int n_texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_field(item, "Sequence"))
            n_texts++;
        else if (!append_template_ids(t, json, item, n_texts ? &t->suffix : &t->prefix, err))
            return false;
    }
    return n_texts == 1 || FAIL(err, "the template \"single\" must hold the text once");
}

/* Like `tokenizers`, this ignores the ids in the file: a token that the vocabulary lacks gets `*next_id`. */
static bool assign_id(tokenizer *t, text_span text, int32_t *next_id, int32_t *id, error *err)
{
    *id = vocabulary_find_spelled(&t->vocab, text);
    if (*id == NO_TOKEN)
        *id = added_set_find(&t->added_raw, text);
    if (*id == NO_TOKEN)
        *id = added_set_find(&t->added_normalized, text);
    if (*id == NO_TOKEN) {
        if (*next_id > MAX_TOKEN_ID)
            return FAIL(err, "there are too many tokens");
        *id = *next_id;
        vocabulary_set(&t->vocab, *id, text);
    }
    *next_id = MAX(*next_id, *id + 1);
    return true;
}

static bool looks_like_markup(text_span text)
{
    char first = text.data[0], last = text.data[text.length - 1];
    return (first == '<' && last == '>') || (first == '[' && last == ']') || strstr(text.data, "｜");
}

static bool read_added_token(tokenizer *t, const json_t *json, int32_t *next_id, error *err)
{
    text_span text = {.length = json_string_length(json_field(json, "content"))};
    added_token token = {0};
    bool special = false;
    if (!json_field_text(json, "content", &text.data, err) ||
        !json_field_flag(json, "special", &special, err))
        return false;
    if (text.length > MAX_ADDED_TOKEN_BYTES)
        return FAIL(err, "content is longer than %d bytes", MAX_ADDED_TOKEN_BYTES);
    if (!text.length)
        return true;
    bool normalized = !special;
    if (!json_field_flag(json, "normalized", &normalized, err) ||
        !json_field_flag(json, "lstrip", &token.lstrip, err) ||
        !json_field_flag(json, "rstrip", &token.rstrip, err) ||
        !json_field_flag(json, "single_word", &token.single_word, err) ||
        !assign_id(t, text, next_id, &token.id, err))
        return false;
    t->vocab.tokens.items[token.id].added = true;
    t->vocab.tokens.items[token.id].special |= special;
    token.control = special || looks_like_markup(text);
    buf storage = {0};
    if (normalized)
        added_set_put(&t->added_normalized, normalize(t, text, &storage), token);
    else
        added_set_put(&t->added_raw, text, token);
    buf_free(&storage);
    return true;
}

static bool read_added_tokens(tokenizer *t, const json_t *list, error *err)
{
    if (list && !json_is_array(list))
        return FAIL(err, "added_tokens must be a list");
    int32_t next_id = json_object_size(t->vocab.ids);
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!read_added_token(t, json_array_get(list, i), &next_id, err)) {
            error_prefix(err, "added_tokens[%zu]", i);
            return false;
        }
    }
    return true;
}

static bool read_parts(tokenizer *t, const json_t *root, error *err)
{
    return (t->splits = splitter_load(root, err)) &&
           components_read(root, "normalizer", "normalizers", read_normalizer, t, err) &&
           components_read(root, "decoder", "decoders", read_decoder, t, err) &&
           (t->merges = bpe_load(json_field(root, "model"), &t->vocab, err)) &&
           read_added_tokens(t, json_field(root, "added_tokens"), err) &&
           components_read(root, "post_processor", "processors", read_post_processor, t, err);
}

tokenizer *tokenizer_load(const char *path, error *err)
{
    json_t *root = file_read_json(path, err);
    if (!root)
        return NULL;
    tokenizer *t = xcalloc(1, sizeof *t);
    bool ok = read_parts(t, root, err);
    json_decref(root);
    if (ok)
        return t;
    error_prefix(err, "%s", path);
    tokenizer_free(t);
    return NULL;
}

void tokenizer_free(tokenizer *t)
{
    if (!t)
        return;
    vec_free(&t->prefix);
    vec_free(&t->suffix);
    added_set_free(&t->added_raw);
    added_set_free(&t->added_normalized);
    splitter_free(t->splits);
    bpe_free(t->merges);
    vocabulary_free(&t->vocab);
    free(t);
}

/* One call of tokenizer_encode. */
typedef struct {
    const tokenizer *t;
    token_vec *ids;
    bool guarded;
    buf normalized, unguarded;
    split_state split;
    bpe_state merge;
} encoder;

/* Emits the tokens of `set` that are in `text`, and leaves what lies between them to `encode_rest`. */
static bool encode_around(encoder *e, const added_set *set, text_span text,
                          bool (*encode_rest)(encoder *, text_span, error *), error *err)
{
    added_walk walk = {.set = set, .text = text};
    for (;;) {
        text_span before;
        int32_t id = added_walk_next(&walk, &before);
        if (before.length && !encode_rest(e, before, err))
            return false;
        if (id == NO_TOKEN)
            return true;
        vec_push(e->ids, id);
    }
}

static text_span remove_guards(text_span text, buf *storage)
{
    const char *at = text.data, *end = at + text.length, *guard;
    buf_truncate(storage, 0);
    while ((guard = memmem(at, (size_t)(end - at), GUARD, GUARD_BYTES))) {
        const char *after = guard + GUARD_BYTES;
        bool doubled = end - after >= GUARD_BYTES && !memcmp(after, GUARD, GUARD_BYTES);
        buf_append(storage, at, (size_t)((doubled ? after : guard) - at));
        at = doubled ? after + GUARD_BYTES : after;
    }
    if (at == text.data)
        return text;
    buf_append(storage, at, (size_t)(end - at));
    return (text_span){buf_text(storage), storage->length};
}

static bool split_and_merge(encoder *e, text_span text, error *err)
{
    if (e->guarded)
        text = remove_guards(text, &e->unguarded);
    if (!splitter_split(e->t->splits, text, &e->split, err))
        return false;
    for (size_t i = 0; i < e->split.pieces.count; i++) {
        text_span piece = e->split.pieces.items[i];
        size_t n_long = piece.length > LONG_PIECE_BYTES ? piece.length : 0;
        if (!allowance_fits(n_long * LONG_MEMORY_PER_BYTE) || !allowance_spend(n_long * LONG_NS_PER_BYTE))
            return FAIL(err, OVER_ALLOWANCE);
        bpe_encode(e->t->merges, piece, &e->merge, e->ids);
    }
    return true;
}

static bool normalize_and_encode(encoder *e, text_span text, error *err)
{
    text_span normal = normalize(e->t, text, &e->normalized);
    if (!allowance_spend((normal.length - MIN(normal.length, text.length)) * NS_PER_BYTE))
        return FAIL(err, OVER_ALLOWANCE);
    return encode_around(e, &e->t->added_normalized, normal, split_and_merge, err);
}

static bool encode(encoder e, const char *text, size_t length, bool add_special, error *err)
{
    const tokenizer *t = e.t;
    token_vec *ids = e.ids;
    if (length > MAX_TEXT_BYTES)
        return FAIL(err, "the text is longer than %d bytes", MAX_TEXT_BYTES);
    if (!allowance_spend(length * NS_PER_BYTE))
        return FAIL(err, OVER_ALLOWANCE);
    text_span whole = {length ? text : "", length};
    size_t valid_length = utf8_valid_length(whole);
    if (valid_length < length)
        return FAIL(err, "the text is not valid UTF-8 at byte %zu", valid_length);

    if (add_special && t->prefix.count)
        vec_append(ids, t->prefix.items, t->prefix.count);
    bool ok = encode_around(&e, &t->added_raw, whole, normalize_and_encode, err);
    if (add_special && t->suffix.count)
        vec_append(ids, t->suffix.items, t->suffix.count);
    buf_free(&e.normalized);
    buf_free(&e.unguarded);
    split_state_free(&e.split);
    bpe_state_free(&e.merge);
    return ok;
}

bool tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special, token_vec *ids,
                      error *err)
{
    return encode((encoder){.t = t, .ids = ids}, text, length, add_special, err);
}

bool tokenizer_encode_guarded(const tokenizer *t, const char *text, size_t length, bool add_special,
                              token_vec *ids, error *err)
{
    return encode((encoder){.t = t, .ids = ids, .guarded = true}, text, length, add_special, err);
}

/* A template may trim a text before it puts the next one right after it. */
static text_span trim_end(text_span text)
{
    for (size_t at = text.length; at; text.length = at) {
        int32_t code = utf8_previous(text, &at);
        if (code >= ' ' && !unicode_is_white(code))
            break;
    }
    return text;
}

static bool needs_guard(const tokenizer *t, text_span text, size_t at)
{
    return added_set_meets_control(&t->added_raw, text, at) ||
           added_set_meets_control(&t->added_normalized, text, at) ||
           (text.data[at] == GUARD[0] && text.length - at >= GUARD_BYTES &&
            !memcmp(text.data + at, GUARD, GUARD_BYTES));
}

bool tokenizer_guard(const tokenizer *t, const char *text, size_t length, buf *out)
{
    buf storage = {0};
    text_span whole = {text, length};
    /* Under NFKC, "＜" becomes "<". */
    if (t->added_normalized.nodes.count && t->form.compatibility)
        whole = normalize(t, whole, &storage);
    text_span trimmed = trim_end(whole);
    size_t copied = 0;
    for (size_t at = 0; at < trimmed.length;) {
        if (!needs_guard(t, trimmed, at)) {
            at++;
            continue;
        }
        utf8_next(trimmed, &at);
        buf_append(out, whole.data + copied, at - copied);
        buf_append_text(out, GUARD);
        copied = at;
    }
    if (copied)
        buf_append(out, whole.data + copied, whole.length - copied);
    allowance_take(copied ? whole.length : 0); /* NFKC may have made it far longer than the body. */
    buf_free(&storage);
    return copied;
}

static token_entry entry_of(const tokenizer *t, int32_t id)
{
    return id >= 0 && id < tokenizer_size(t) ? t->vocab.tokens.items[id] : (token_entry){0};
}

const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length)
{
    token_entry entry = entry_of(t, id);
    *length = entry.length;
    return entry.length ? t->vocab.bytes.data + entry.offset : "";
}

bool tokenizer_is_special(const tokenizer *t, int32_t id)
{
    return entry_of(t, id).special;
}

bool tokenizer_is_added(const tokenizer *t, int32_t id)
{
    return entry_of(t, id).added;
}

int32_t tokenizer_find(const tokenizer *t, const char *text, size_t length)
{
    text_span wanted = {text, length};
    buf storage = {0};
    int32_t id = added_set_find(&t->added_raw, wanted);
    if (id == NO_TOKEN && utf8_valid_length(wanted) == length)
        id = added_set_find(&t->added_normalized, normalize(t, wanted, &storage));
    if (id == NO_TOKEN)
        id = vocabulary_find(&t->vocab, wanted, &storage);
    buf_free(&storage);
    return id;
}

int32_t tokenizer_size(const tokenizer *t)
{
    return (int32_t)t->vocab.tokens.count;
}
