/* Which slots hold which image's features. A slot holds one token, so room is never fragmented. */
#pragma once

#include "base/sha256.h"

enum { MAX_CACHED_IMAGES = 1024 };

typedef struct feature_cache feature_cache;

feature_cache *feature_cache_create(int n_slots);
void feature_cache_free(feature_cache *cache);

/* The slot of each of the image's tokens, until it is forgotten; or NULL. Counts as a use. */
const int32_t *feature_cache_find(feature_cache *cache, const digest *content);

/* The same for a new image, which makes room by forgetting those that were used longest ago. */
const int32_t *feature_cache_add(feature_cache *cache, const digest *content, int n_tokens);
