/* Byte-pair merges within one piece of text. */
#pragma once

#include "tokenizer/vocabulary.h"

typedef struct bpe bpe;

/* One thread's working memory. A zeroed one is ready. */
typedef struct {
    VEC(struct bpe_symbol) symbols;
    VEC(struct bpe_candidate) heap;
    buf spelling;
} bpe_state;

/* From the "model" of a tokenizer.json, whose vocabulary is loaded into `vocab`, which outlives the result.
 */
bpe *bpe_load(const json_t *model, vocabulary *vocab, error *err);
void bpe_free(bpe *b);

/* Appends the ids of a piece shorter than 2 GiB, in time n log n. */
void bpe_encode(const bpe *b, text_span piece, bpe_state *state, token_vec *ids);
void bpe_state_free(bpe_state *state);
