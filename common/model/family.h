/* Which blocks make up a layer in each family. */
#pragma once

#include "model/block.h"

typedef struct {
    const float *attention_norm, *feed_forward_norm;
    const attention *attention;
    const feed_forward *feed_forward;
} layer;

/* The MTP layer has the index after the last main layer. */
layer family_load_layer(const workspace *ws, int index);
