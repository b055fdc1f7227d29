#include "schedule/sequence.h"

#include "base/macros.h"
#include "kv/snapshot.h"
#include "schedule/sliding.h"

/* Along a prompt, snapshots are at least so many pages apart, and take at most a quarter as many. */
enum { MIN_SNAPSHOT_PERIOD = 32, PAGES_PER_SNAPSHOT_PAGE = 4 };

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
    if (!sequence_tokens_valid(rules, prompt, n_prompt, err) ||
        !images_check(&seq->images, &rules->images, prompt, (int)n_prompt, err))
        return false;
    vec_append(&seq->tokens, prompt, n_prompt);
    seq->n_prompt = (int)n_prompt;
    seq->state.n_pages = rules->n_state_pages;
    seq->sliding.rule = rules->sliding;
    seq->hidden = xcalloc(rules->width, sizeof *seq->hidden);
    memcpy(&root, key_root, sizeof root);
    sha256 *hash = sha256_create();
    if (rules->prefix_cache) {
        seq->n_keys = (int)page_key_count(n_prompt);
        seq->keys = xcalloc(seq->n_keys, sizeof *seq->keys);
        page_key_chain(hash, &root, prompt, n_prompt, &seq->images, rules->keys_next_token, seq->keys);
    }
    /* Tenants share cached features no more than they do pages. */
    for (size_t i = 0; i < seq->images.count; i++) {
        sha256_add(hash, &root, sizeof root);
        sha256_add(hash, &seq->images.items[i].content, sizeof root);
        seq->images.items[i].content = sha256_finish(hash);
    }
    sha256_free(hash);
    return true;
}

void sequence_destroy(sequence *seq, page_pool *pool)
{
    fetch_end(seq->fetch);
    sequence_evict(seq, pool);
    vec_free(&seq->tokens);
    vec_free(&seq->pages);
    vec_free(&seq->sliding.pages);
    vec_free(&seq->state.pages);
    vec_free(&seq->state.restored);
    vec_free(&seq->state.saved);
    images_free(&seq->images);
    free(seq->keys);
    free(seq->hidden);
}

static int pages_missing(const sequence *seq, int n_positions)
{
    return MAX(0, CEIL_DIV(n_positions, PAGE_TOKENS) - (int)seq->pages.count);
}

int sequence_pages_missing(const sequence *seq)
{
    return pages_missing(seq, (int)seq->tokens.count);
}

bool sequence_grow(sequence *seq, page_pool *pool, int n_positions)
{
    int n_next = MIN(n_positions - seq->n_computed, PAGE_TOKENS);
    return page_pool_extend(pool, &seq->pages, pages_missing(seq, n_positions)) &&
           sliding_make_room(seq, pool, n_next) == n_next;
}

static int count_cached_pages(const sequence *seq, key_finder in)
{
    int n_pages = seq->n_computed / PAGE_TOKENS;
    while (n_pages < seq->n_keys - seq->n_barred && key_is_in(in, &seq->keys[n_pages]))
        n_pages++;
    return n_pages;
}

/* Cuts a hit back to its latest snapshot and window. A pool with no room for those beside the sequence gives
 * no hit. */
static int count_resumable_pages(const sequence *seq, const page_pool *pool, key_finder in, int n_pages)
{
    int n_own = seq->n_computed / PAGE_TOKENS, n_state = seq->state.n_pages;
    n_pages = sliding_count_resumable(seq, in, n_pages, n_own);
    while (n_pages > n_own && !snapshot_is_cached(in, &seq->keys[n_pages - 1], n_state))
        n_pages = sliding_count_resumable(seq, in, n_pages - 1, n_own);
    int n_beside = 2 * n_state + sliding_pages_after_hit(seq, n_pages);
    return n_beside && CEIL_DIV((int)seq->tokens.count, PAGE_TOKENS) + n_beside > page_pool_counts(pool).total
               ? n_own
               : n_pages;
}

int sequence_count_cached(const sequence *seq, const page_pool *pool)
{
    key_finder in = page_pool_finder(pool);
    return count_resumable_pages(seq, pool, in, count_cached_pages(seq, in)) * PAGE_TOKENS;
}

int sequence_list_hit(const sequence *seq, const page_pool *pool, key_finder in, digest_vec *keys)
{
    int n_pages = count_resumable_pages(seq, pool, in, count_cached_pages(seq, in));
    for (int index = seq->n_computed / PAGE_TOKENS; index < n_pages; index++)
        vec_push(keys, seq->keys[index]);
    sliding_list_keys(seq, n_pages, keys);
    if (n_pages)
        snapshot_list_keys(&seq->keys[n_pages - 1], seq->state.n_pages, keys);
    return n_pages * PAGE_TOKENS;
}

void sequence_find_branch(sequence *seq, key_finder in)
{
    if (seq->state.n_pages || seq->sliding.rule.n_parts)
        seq->state.branch = count_cached_pages(seq, in);
}

bool sequence_admit(sequence *seq, page_pool *pool, int n_spare)
{
    int n_tokens = (int)seq->tokens.count, n_state = seq->state.n_pages;
    CHECK(seq->pages.count == 0);
    seq->n_cached = 0;
    sequence_adopt_cached(seq, pool);
    if (pages_missing(seq, n_tokens) + sliding_pages_missing(seq) + n_state + n_spare <=
        page_pool_available(pool))
        return page_pool_extend(pool, &seq->state.pages, n_state) && sliding_fill_span(seq, pool) &&
               page_pool_extend(pool, &seq->pages, pages_missing(seq, n_tokens));
    sequence_evict(seq, pool);
    return false;
}

void sequence_adopt_cached(sequence *seq, page_pool *pool)
{
    sequence_state *state = &seq->state;
    key_finder in = page_pool_finder(pool);
    int first = seq->n_computed / PAGE_TOKENS, n_cached = count_cached_pages(seq, in);
    int n_pages = seq->imported ? n_cached : count_resumable_pages(seq, pool, in, n_cached);
    state->branch = MAX(state->branch, n_cached);
    bool is_seated = seq->pages.count > 0;
    if (n_pages == first || (is_seated && sliding_pages_after_hit(seq, n_pages) > page_pool_available(pool)))
        return;
    for (int index = first; index < n_pages; index++) {
        int32_t page = page_pool_find(pool, &seq->keys[index]);
        if (index < (int)seq->pages.count) {
            page_pool_release(pool, seq->pages.items[index]);
            seq->pages.items[index] = page;
        } else {
            vec_push(&seq->pages, page);
        }
    }
    page_pool_release_all(pool, &state->restored);
    if (!seq->imported) {
        snapshot_hold(pool, &seq->keys[n_pages - 1], state->n_pages, &state->restored);
        sliding_adopt(seq, pool, n_pages);
    }
    if (is_seated)
        sliding_fill_span(seq, pool);
    seq->n_published = n_pages;
    seq->n_cached += n_pages * PAGE_TOKENS - seq->n_computed;
    seq->n_computed = n_pages * PAGE_TOKENS;
}

int sequence_resume_period(int n_pages)
{
    return MAX(MIN_SNAPSHOT_PERIOD, PAGES_PER_SNAPSHOT_PAGE * n_pages);
}

/* Where prompts are likely to part: at this one's end, where it left the cache, and now and then. */
static int pages_to_next_snapshot(const sequence *seq, int n_done)
{
    int period = sequence_resume_period(seq->state.n_pages);
    int n_pages = MIN(seq->n_keys, ROUND_UP(n_done + 1, period));
    return seq->state.branch > n_done ? MIN(n_pages, seq->state.branch) : n_pages;
}

int sequence_plan_chunk(sequence *seq, page_pool *pool, int n_tokens)
{
    sequence_state *state = &seq->state;
    page_pool_release_all(pool, &state->saved);
    n_tokens = sliding_make_room(seq, pool, n_tokens);
    int n_pages = pages_to_next_snapshot(seq, seq->n_computed / PAGE_TOKENS),
        n_before = n_pages * PAGE_TOKENS - seq->n_computed;
    bool saves = state->n_pages && n_before > 0 && n_before <= n_tokens &&
                 !snapshot_is_cached(page_pool_finder(pool), &seq->keys[n_pages - 1], state->n_pages) &&
                 page_pool_extend(pool, &state->saved, state->n_pages);
    state->saved_after = n_pages;
    int n_to_next = pages_to_next_snapshot(seq, n_pages) * PAGE_TOKENS - seq->n_computed;
    return saves && n_to_next > n_before && n_to_next <= n_tokens ? n_to_next - PAGE_TOKENS : n_tokens;
}

int sequence_tokens_to_snapshot(const sequence *seq, int n_tokens)
{
    int n_before = seq->state.saved_after * PAGE_TOKENS - seq->n_computed;
    return seq->state.saved.count && n_before <= n_tokens ? n_before : 0;
}

page_vec sequence_list_pages(const sequence *seq, int first_page, int end_page)
{
    page_vec pages = {0};
    vec_append(&pages, seq->pages.items + first_page, end_page - first_page);
    sliding_list_pages(seq, end_page, &pages);
    vec_append(&pages, seq->state.pages.items, seq->state.pages.count);
    return pages;
}

/* Equal keys mean equal bytes. So prompts that arrive together, as a request's choices do, end up with one
 * copy of what they share, which attention then reads once. */
static void publish_page(sequence *seq, page_pool *pool, int index)
{
    int32_t *own = &seq->pages.items[index], published = page_pool_find(pool, &seq->keys[index]);
    if (published == NO_PAGE) {
        page_pool_publish(pool, *own, &seq->keys[index]);
        return;
    }
    page_pool_release(pool, *own);
    *own = published;
}

void sequence_advance(sequence *seq, page_pool *pool, int n_computed)
{
    CHECK(n_computed <= (int)seq->pages.count * PAGE_TOKENS);
    bool has_saved = sequence_tokens_to_snapshot(seq, n_computed - seq->n_computed) > 0;
    seq->n_computed = n_computed;
    int n_complete = MIN(seq->n_keys + seq->n_reply_keys, n_computed / PAGE_TOKENS);
    for (; seq->n_published < n_complete; seq->n_published++)
        publish_page(seq, pool, seq->n_published);
    page_pool_release_all(pool, &seq->state.restored);
    if (has_saved)
        snapshot_publish(pool, &seq->keys[seq->state.saved_after - 1], &seq->state.saved);
    page_pool_release_all(pool, &seq->state.saved);
    sliding_advance(seq, pool);
}

void sequence_withdraw(const sequence *seq, page_pool *pool)
{
    for (int index = seq->n_published; index-- > 0;) {
        page_pool_withdraw(pool, &seq->keys[index]);
        sliding_withdraw(seq, pool, index);
        snapshot_withdraw(pool, &seq->keys[index], seq->state.n_pages);
    }
}

void sequence_evict(sequence *seq, page_pool *pool)
{
    fetch_end(seq->hedge.fetch);
    seq->hedge = (sequence_hedge){0};
    page_pool_release_all(pool, &seq->state.saved);
    page_pool_release_all(pool, &seq->state.restored);
    page_pool_release_all(pool, &seq->state.pages);
    sliding_release(seq, pool);
    page_pool_release_all(pool, &seq->pages);
    seq->n_computed = seq->n_published = seq->n_reply_keys = seq->n_promised = seq->state.branch = 0;
    seq->imported = false;
}
