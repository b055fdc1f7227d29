/* Which blocks make up a layer in each family, and what their tensors are called. */
#pragma once

#include "model/blocks/joint.h"

typedef struct {
    joint before_attention, before_feed_forward;
    const attention *attention;
    const feed_forward *feed_forward;
    int cache_layer; /* of the pages, if its attention has one */
} layer;

const tensor_names *family_names(const model_config *config);

/* Where the MTP module's own tensors are. */
typedef struct {
    char prefix[32];
    const char *layer; /* after the prefix */
    const char *embedding_norm, *hidden_norm, *final_norm, *project;
} draft_names;

draft_names family_draft_names(const model_config *config);

/* The MTP layer has the index after the last main layer. */
layer family_load_layer(const workspace *ws, int index);

/* One layer of a page, if the model has state; else 0. */
int family_piece_bytes(const workspace *ws);

/* How many ranks share attention out: all of them, or 1 if each computes the whole of it. */
int family_attention_ranks(const model_config *config, int n_ranks);
workspace family_attention_workspace(const workspace *ws);
