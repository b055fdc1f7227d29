/* Puts layers together from the blocks that a config lists. The MTP layer has the index after the last main
 * one.
 */
#pragma once

#include "model/blocks/joint.h"

typedef struct {
    joint before_attention, before_feed_forward;
    const attention *attention;
    const feed_forward *feed_forward;
    int cache_layer; /* of the pages, if its attention has one */
} layer;

/* How many ranks share attention out: all of them, or 1 if each computes the whole of it. */
int layers_attention_ranks(const model_config *config, int n_ranks);

/* Fills in the sizes that depend on the kinds of attention. The others are set. */
void layers_add_limits(const model_config *config, backend_limits *limits);

/* For the first `n_layers`. */
cache_plan layers_plan_cache(const workspace *ws, int n_layers);

/* Those same layers, once `ws` has their plan. */
const layer *layers_load(const workspace *ws, int n_layers);
