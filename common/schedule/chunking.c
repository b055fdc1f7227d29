#include "schedule/chunking.h"

#include "base/macros.h"

enum { OLDEST_SHARE_DIVISOR = 4, DEPTH_PER_WEIGHT = 16384, MAX_WEIGHT = 8 };

static int remaining(const sequence *seq)
{
    return seq->n_prompt - seq->n_computed;
}

static int compare(int64_t a, int64_t b)
{
    return (a > b) - (a < b);
}

static int by_urgency(const void *left, const void *right)
{
    const sequence *a = *(sequence *const *)left, *b = *(sequence *const *)right;
    int by_standing = roster_compare_prompts(a, b);
    if (by_standing)
        return by_standing;
    if (remaining(a) != remaining(b))
        return compare(remaining(a), remaining(b));
    return a->arrival_ms != b->arrival_ms ? compare(a->arrival_ms, b->arrival_ms)
                                          : compare((int64_t)a->id, (int64_t)b->id);
}

/* A prompt whose next page another one is computing waits, and then finds it in the cache. */
static bool next_page_is_planned(sequence *const *planned, size_t n_planned, const sequence *seq)
{
    int index = seq->n_computed / PAGE_TOKENS;
    for (size_t i = 0; i < n_planned && index < seq->n_keys; i++) {
        const sequence *other = planned[i];
        if (other->n_published <= index && index < other->n_keys &&
            digest_equal(&other->keys[index], &seq->keys[index]))
            return true;
    }
    return false;
}

static int token_weight(const sequence *seq)
{
    return MIN(1 + seq->n_computed / DEPTH_PER_WEIGHT, MAX_WEIGHT);
}

/* With `whole_pages`, a chunk that leaves some of its prompt ends on a page. It may then be empty. */
static int round_chunk(const sequence *seq, chunk_room room, int n_wanted, int n_most)
{
    int unit = room.whole_pages ? PAGE_TOKENS : 1, n_tokens = MIN(ROUND_UP(n_wanted, unit), n_most);
    return n_tokens < remaining(seq) ? n_tokens / unit * unit : remaining(seq);
}

void chunking_plan(step *s, sequence_vec *ready, page_pool *pool, chunk_room room)
{
    if (!ready->count)
        return;
    for (size_t i = 0; i < ready->count; i++)
        sequence_adopt_cached(ready->items[i], pool);
    const sequence *oldest = ready->items[0];
    int reserved_tokens =
        round_chunk(oldest, room, CEIL_DIV(room.n_tokens, OLDEST_SHARE_DIVISOR), room.n_tokens);
    int n_tokens = room.n_tokens - reserved_tokens, n_chunks = room.n_chunks - 1;

    qsort(ready->items, ready->count, sizeof *ready->items, by_urgency);
    for (size_t i = 0; i < ready->count; i++) {
        sequence *seq = ready->items[i];
        if (seq == oldest) {
            n_tokens += reserved_tokens;
            n_chunks++;
        }
        int weight = room.weighs_depth ? token_weight(seq) : 1;
        int n_free = seq->hedge.n_most_tokens ? MIN(n_tokens, seq->hedge.n_most_tokens) : n_tokens;
        int n_most = round_chunk(seq, room, CEIL_DIV(n_tokens, weight), n_free);
        if (!n_most || !n_chunks || next_page_is_planned(ready->items, s->chunks.count, seq))
            continue;
        step_chunk chunk = {.seq.id = seq->id,
                            .first_position = seq->n_computed,
                            .n_tokens = sequence_plan_chunk(seq, pool, n_most)};
        if (!chunk.n_tokens)
            continue;
        ready->items[i] = ready->items[s->chunks.count];
        ready->items[s->chunks.count] = seq;
        vec_push(&s->chunks, chunk);
        n_tokens -= MIN(n_tokens, chunk.n_tokens * weight);
        n_chunks--;
    }
}
