/* Pairs of workers between which KV does not move, although both are ready. Requests go round such a pair,
 * and try it again after a pause that doubles. The decode worker has the record. */
#pragma once

#include "router/cluster/worker.h"

enum { PAIR_FIRST_PAUSE_MS = 2000, PAIR_LONGEST_PAUSE_MS = 256000, PAIR_MEMORY_MS = 600000 };

void pair_failed(worker *decode, uint64_t prefill, const char *cause, int64_t now_ms);

/* After a transfer between the two, or when the prefill worker has left. */
void pair_forget(worker *decode, uint64_t prefill);

/* Forgets the pairs that no request has tried for long. */
void pairs_expire(worker *decode, int64_t now_ms);

bool pair_is_paused(const worker *decode, uint64_t prefill, int64_t now_ms);
