/* Request traces in Mooncake's format: a JSON object a line, with `timestamp` (ms), `input_length`,
 * `output_length` and `hash_ids`, one id for each block of the prompt. Equal ids mean an equal prefix. */
#pragma once

#include "base/error.h"
#include "base/vec.h"

enum { TRACE_BLOCK_TOKENS = 512, TRACE_MAX_TOKENS = 1 << 24, TRACE_MAX_REQUESTS = 10000000 };

typedef struct {
    double arrival_ms;     /* since the earliest request */
    int n_input, n_output; /* tokens, at least 1 of each */
    int line;              /* in the file, from 1 */
    int first_id, n_ids;   /* in the trace's `ids`; the last block may be partial */
} trace_request;

typedef struct {
    int block_tokens;
    VEC(trace_request) requests; /* in order of arrival, then of lines; never empty */
    VEC(uint64_t) ids;
} trace;

/* Errors name the path and the line. The caller frees `out`, which is empty after a failure. */
bool trace_read(const char *path, int block_tokens, trace *out, error *err);
void trace_free(trace *t);

/* Shrinks blocks, and so prompts, by one factor and outputs by another, both in (0, 1]. Nothing goes under a
 * token, and what was shared stays shared. */
void trace_shrink(trace *t, double input_scale, double output_scale);

/* Appends the request's prompt: `n_input` ids below `vocab`. A block's tokens depend on its id and `seed`
 * alone. */
void trace_tokens(const trace *t, const trace_request *request, uint64_t seed, int vocab, token_vec *out);

/* Appends the first `n_tokens` ids of the endless block that `id` and `seed` name. */
void trace_block_tokens(uint64_t id, int n_tokens, uint64_t seed, int vocab, token_vec *out);
