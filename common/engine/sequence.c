#include "engine/sequence.h"

#include "base/macros.h"

bool sequence_tokens_valid(const sequence_rules *rules, const int32_t *tokens, size_t count, error *err)
{
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= rules->vocab)
            return FAIL(err, "token %d is outside the vocabulary of %d", tokens[i], rules->vocab);
    return true;
}

bool sequence_init(sequence *seq, const sequence_rules *rules, const int32_t *prompt, size_t n_prompt,
                   const void *key_root, size_t root_bytes, error *err)
{
    digest root;
    if (n_prompt == 0 || n_prompt > (size_t)rules->max_context)
        return FAIL(err, "the prompt has %zu tokens, and this worker takes 1 to %d", n_prompt,
                    rules->max_context);
    if (root_bytes != sizeof root)
        return FAIL(err, "the root of the page keys has %zu bytes instead of %zu", root_bytes, sizeof root);
    if (!sequence_tokens_valid(rules, prompt, n_prompt, err))
        return false;
    vec_append(&seq->tokens, prompt, n_prompt);
    seq->n_prompt = (int)n_prompt;
    seq->hidden = xcalloc(rules->width, sizeof *seq->hidden);
    if (rules->prefix_cache) {
        memcpy(&root, key_root, sizeof root);
        seq->n_keys = (int)page_key_count(n_prompt);
        seq->keys = xcalloc(seq->n_keys, sizeof *seq->keys);
        sha256 *hash = sha256_create();
        page_key_chain(hash, &root, prompt, n_prompt, NULL, rules->drafting, seq->keys);
        sha256_free(hash);
    }
    return true;
}

void sequence_destroy(sequence *seq, page_pool *pool)
{
    sequence_evict(seq, pool);
    vec_free(&seq->tokens);
    vec_free(&seq->pages);
    free(seq->keys);
    free(seq->hidden);
}

static int pages_missing(const sequence *seq, int n_positions)
{
    return MAX(0, CEIL_DIV(n_positions, PAGE_TOKENS) - (int)seq->pages.count);
}

bool sequence_grow(sequence *seq, page_pool *pool, int n_positions)
{
    int n_missing = pages_missing(seq, n_positions);
    vec_reserve(&seq->pages, seq->pages.count + n_missing);
    if (!page_pool_take(pool, n_missing, seq->pages.items + seq->pages.count))
        return false;
    seq->pages.count += n_missing;
    return true;
}

bool sequence_admit(sequence *seq, page_pool *pool, int n_spare)
{
    int n_tokens = (int)seq->tokens.count;
    CHECK(seq->pages.count == 0);
    seq->n_cached = 0;
    sequence_adopt_cached(seq, pool);
    if (pages_missing(seq, n_tokens) + n_spare <= page_pool_available(pool))
        return sequence_grow(seq, pool, n_tokens);
    sequence_evict(seq, pool);
    return false;
}

void sequence_adopt_cached(sequence *seq, page_pool *pool)
{
    for (int index = seq->n_computed / PAGE_TOKENS; index < seq->n_keys; index++) {
        int32_t page = page_pool_find(pool, &seq->keys[index]);
        if (page == NO_PAGE)
            return;
        if (index < (int)seq->pages.count) {
            page_pool_release(pool, seq->pages.items[index]);
            seq->pages.items[index] = page;
        } else {
            vec_push(&seq->pages, page);
        }
        seq->n_published = index + 1;
        seq->n_cached += seq->n_published * PAGE_TOKENS - seq->n_computed;
        seq->n_computed = seq->n_published * PAGE_TOKENS;
    }
}

void sequence_advance(sequence *seq, page_pool *pool, int n_computed)
{
    CHECK(n_computed <= (int)seq->pages.count * PAGE_TOKENS);
    seq->n_computed = n_computed;
    int n_complete = seq->keeps_private ? 0 : MIN(seq->n_keys, n_computed / PAGE_TOKENS);
    for (; seq->n_published < n_complete; seq->n_published++)
        page_pool_publish(pool, seq->pages.items[seq->n_published], &seq->keys[seq->n_published]);
}

void sequence_withdraw(const sequence *seq, page_pool *pool)
{
    for (int index = seq->n_published; index-- > 0;)
        page_pool_withdraw(pool, seq->pages.items[index]);
}

void sequence_evict(sequence *seq, page_pool *pool)
{
    /* Last page first, so that the cache loses a prompt's tail before its head. */
    while (seq->pages.count)
        page_pool_release(pool, seq->pages.items[--seq->pages.count]);
    seq->n_computed = seq->n_published = 0;
    seq->imported = false;
}
