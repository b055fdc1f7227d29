/* What MTP has beside a layer of its own: it joins a token's embedding with the hidden state before it. */
#pragma once

#include "model/blocks/joint.h"

typedef struct {
    norm_op embedding_norm, hidden_norm;
    linear project, project_streams; /* the second only with streams */
    bf16 *chosen, *chosen_seeds;     /* [max_decode_rows] of each; the second only with streams */
    joint last;
} draft_module;

/* What the names of the module's tensors start with. */
typedef struct {
    char text[48];
} draft_root;

draft_root draft_root_of(const model_config *config);

draft_module draft_load(const workspace *ws, bf16 *hidden, int hidden_width);

/* From the embeddings in `ws->out` to the layer's input there. Returns the seeds of its first joint. */
const bf16 *draft_join(const draft_module *d, const workspace *ws, const bf16 *hidden, int n_rows);

/* Copies some rows of the last join to `chosen`, and returns their seeds. */
const bf16 *draft_choose(const draft_module *d, const workspace *ws, const int32_t *rows, int n_rows);
