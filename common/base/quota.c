#include "base/quota.h"

#include "base/alloc.h"
#include "base/error.h"

enum { TAKEN_PER_FREE = 4 };

/* Returns the owner's new total. */
static size_t add_to_owner(quota *q, uint64_t owner, size_t change)
{
    size_t *tally = idmap_get(&q->owners, owner);
    if (!tally)
        idmap_put(&q->owners, owner, tally = xcalloc(1, sizeof *tally));
    size_t total = *tally += change;
    if (!total)
        free(idmap_remove(&q->owners, owner));
    return total;
}

bool quota_hold(quota *q, uint64_t owner, size_t *held, size_t amount)
{
    size_t change = amount - *held; /* It wraps round, and so do the sums. */
    size_t owned = owner == QUOTA_SOLE_OWNER ? amount : add_to_owner(q, owner, change);
    q->used += change;
    *held = amount;
    return q->used <= q->limit && (owned == amount || owned / TAKEN_PER_FREE <= q->limit - q->used);
}

void quota_free(quota *q)
{
    CHECK(!q->used);
    idmap_free(&q->owners);
}
