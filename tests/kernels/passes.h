/* Takes sequences that have the same tokens through passes of different shapes, for operations that read a
 * ring and compressed rows. Their pages are scattered over a pool that starts as NaN. */
#pragma once

#include "tests/kernels/harness.h"

enum { WHOLE, CHUNKED, DRAFTED, ALONE, N_WAYS }; /* a sequence for each */

/* Tables of inputs have a row for each of so many tokens, which then repeat, and as many for wrong drafts. */
enum { N_DISTINCT = 331, N_INPUTS = 2 * N_DISTINCT };

typedef struct {
    rig *rig;
    int first, end; /* the positions that are computed; earlier ones are only put in the ring */
    tensor pool;
    page_store store;
    int32_t *pages, tables[N_WAYS]; /* host */
    const int32_t *device_pages;
    token_ring ring;
    char *slots;         /* host, [N_INPUTS, ring.fresh_bytes], for the test to fill */
    paged_kv compressed; /* without places */
} sequences;

typedef struct {
    int way, position;
    bool is_wrong;
} pass_row;

typedef struct {
    row_places at;
    token_ring ring;
    paged_kv compressed;
    pass_row *rows; /* host */
} pass;

/* `compressed` gives the rows' layout and ratio. The ring reaches `n_seen` tokens back. */
sequences sequences_make(rig *r, int first, int end, paged_kv compressed, int n_seen, int slot_bytes);

/* In the host's copy of the pool. */
char *sequences_compressed_row(const sequences *s, int way, int index);

/* Calls `run` for each pass, and then writes the ring. */
void sequences_play(const sequences *s, void (*run)(void *context, const pass *p), void *context);

/* A device copy of each row's entry in a host table of N_INPUTS. Padding rows get NaN. */
void *pass_inputs(const sequences *s, const pass *p, const void *table, size_t row_bytes);
