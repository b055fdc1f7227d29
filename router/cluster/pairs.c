#include "router/cluster/pairs.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/macros.h"

static broken_pair *find(const worker *decode, uint64_t prefill)
{
    for (size_t i = 0; i < decode->broken_pairs.count; i++)
        if (decode->broken_pairs.items[i].prefill == prefill)
            return &decode->broken_pairs.items[i];
    return NULL;
}

bool pair_is_paused(const worker *decode, uint64_t prefill, int64_t now_ms)
{
    const broken_pair *pair = find(decode, prefill);
    return pair && now_ms < pair->retry_ms;
}

void pair_failed(worker *decode, uint64_t prefill, const char *cause, int64_t now_ms)
{
    if (pair_is_paused(decode, prefill, now_ms)) /* Those that were under way together count once. */
        return;
    if (!find(decode, prefill))
        vec_push(&decode->broken_pairs, (broken_pair){.prefill = prefill});
    broken_pair *pair = find(decode, prefill);
    pair->pause_ms = MIN(MAX(2 * pair->pause_ms, PAIR_FIRST_PAUSE_MS), PAIR_LONGEST_PAUSE_MS);
    pair->retry_ms = now_ms + pair->pause_ms;
    error_set(&pair->cause, "%s", cause);
    log_warn("prefill worker %016" PRIx64 " cannot send KV to decode worker %016" PRIx64
             " at %s, so they are not paired for %d s: %s",
             prefill, decode->id, decode->status->address, pair->pause_ms / 1000, cause);
}

void pair_forget(worker *decode, uint64_t prefill)
{
    const broken_pair *pair = find(decode, prefill);
    if (!pair)
        return;
    size_t index = pair - decode->broken_pairs.items;
    vec_remove(&decode->broken_pairs, index);
}

void pairs_expire(worker *decode, int64_t now_ms)
{
    for (size_t i = decode->broken_pairs.count; i-- > 0;)
        if (now_ms > decode->broken_pairs.items[i].retry_ms + PAIR_MEMORY_MS)
            vec_remove(&decode->broken_pairs, i);
}
