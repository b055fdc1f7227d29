/* DeepSeek V4's compressed rows, and the indexer that chooses among those of a ratio of 4. */
#pragma once

#include "model/blocks/block.h"

typedef struct compressor compressor;

/* How a row of a head's size lies, in the window too. */
paged_kv compressor_rows(const workspace *ws);

/* What a layer's rows and keys take of a page. */
int compressor_page_bytes(const workspace *ws, int ratio);

/* `index_queries`, rows `q_stride` apart, will hold the indexer's rotated queries. */
const compressor *compressor_load(const workspace *ws, int ratio, const bf16 *index_queries, int q_stride);

/* Projects `ws->in`. Both products are narrow, so it overlaps the attention's own, which must come just
 * before. */
void compressor_project(const compressor *self, const workspace *ws, const batch *rows);

/* Writes the rows that this pass completes. */
void compressor_store(const compressor *self, const workspace *ws, const batch *rows);

/* Fills in which compressed rows each token attends to. */
void compressor_choose(const compressor *self, const workspace *ws, const batch *rows,
                       sparse_attention_op *op);

void compressor_keep(const compressor *self, const workspace *ws, const batch *rows);
