/* The rotary position settings of config.json. Private to this folder. */
#pragma once

#include <jansson.h>

#include "checkpoint/config.h"

enum { MAX_CONTEXT_TOKENS = 1 << 24 }; /* positions stay exact as floats */

/* Fills in config->rope and config->attention_scale, and extends config->max_context under YaRN. The
 * attention sizes, rope.n_pairs and rope.adjacent_pairs are already set. */
bool rope_read(const json_t *json, model_config *config, error *err);
