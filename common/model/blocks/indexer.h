/* DeepSeek V3.2's indexer, which chooses the positions that each token attends to. Its key for a token
 * follows that token's cache row, so pools and transfers see only a wider row. */
#pragma once

#include "model/blocks/block.h"

/* The most rows that choose at once. Each takes a copy of what it chose. */
enum { INDEXER_ROWS = 64 };

typedef struct indexer indexer;

/* Reads the normalised query latent. Makes room for its keys in `cache`. */
const indexer *indexer_load(const workspace *ws, const bf16 *query_latent, int stride, paged_kv *cache);

/* Writes the keys, and prepares the queries. */
void indexer_store(const indexer *self, const workspace *ws, const batch *rows, const paged_kv *kv);

/* Returns a cache, good until the next call, in which each of these rows is a sequence of what it chose. */
paged_kv indexer_select(const indexer *self, const workspace *ws, const paged_kv *kv, size_t first_row,
                        int n_rows);
