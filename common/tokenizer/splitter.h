/* The pre-tokenizer: cuts text into the pieces inside which merges happen. */
#pragma once

#include <jansson.h>

#include "base/vec.h"
#include "tokenizer/pattern.h"

typedef struct splitter splitter;
typedef VEC(text_span) span_vec;

/* One thread's result and working memory. A zeroed one is ready. */
typedef struct {
    span_vec pieces; /* none is empty; they point into the text or into `spaced` */
    span_vec inputs;
    buf spaced;
    pattern_search search;
} split_state;

/* From the root of a tokenizer.json. */
splitter *splitter_load(const json_t *root, error *err);
void splitter_free(splitter *s);

/* Replaces state->pieces. */
bool splitter_split(const splitter *s, text_span text, split_state *state, error *err);
void split_state_free(split_state *state);
