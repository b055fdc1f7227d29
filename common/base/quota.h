/* An amount that owners share, of which none may take all: each may have four times what it leaves free (a
 * dynamic threshold). One thread only. Start from a zeroed one with a limit. */
#pragma once

#include <stdbool.h>

#include "base/idmap.h"

enum { QUOTA_SOLE_OWNER = 0 }; /* has no rivals, and so may take all */

typedef struct {
    size_t limit, used;
    idmap owners;
} quota;

/* Makes `*held`, the count of one of the owner's holders, this amount. False if that is more than it may
 * have; it is counted all the same. An owner's only holder is bound by the limit alone. */
bool quota_hold(quota *q, uint64_t owner, size_t *held, size_t amount);

/* Once nothing is held. */
void quota_free(quota *q);
