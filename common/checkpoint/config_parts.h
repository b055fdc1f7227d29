/* The readers of config.json's parts, and what they share. */
#pragma once

#include <string.h>

#include "base/json_field.h"
#include "checkpoint/config.h"

/* The first four limits are what the backends take; tests/unit/checkpoint holds them to backend/ops.h. */
enum {
    HEAD_DIM_LIMIT = 256,
    KV_RANK_LIMIT = 512,
    LATENT_ROPE_LIMIT = 64,
    INDEX_DIM_LIMIT = 128,
    INDEX_CHOSEN_LIMIT = 1 << 14,
    VOCAB_LIMIT = 1 << 21,
    WIDTH_LIMIT = 1 << 16,
    FFN_WIDTH_LIMIT = 1 << 18,
    DRAFT_LAYER_LIMIT = 16,
    HEAD_LIMIT = 512,
    SIZE_STEP = 8,
};

/* Starts `config` from the defaults of the family that model_type names. */
bool family_read(const json_t *json, model_config *config, error *err);

/* After the sizes of the layers. */
bool experts_read(const json_t *json, model_config *config, error *err);

bool indexer_read(const json_t *json, model_config *config, error *err);
bool window_read(const json_t *json, model_config *config, error *err);
bool recurrence_read(const json_t *json, model_config *config, error *err);

/* From the whole of config.json, after its text_config; and from preprocessor_config.json. */
bool vision_read(const json_t *json, model_config *config, error *err);
bool preprocessor_read(const json_t *json, model_config *config, error *err);

static inline bool is_null(const json_t *json, const char *key)
{
    return json_is_null(json_object_get(json, key));
}

/* A count of things that the model may lack: null means none, while absence means the default. */
static inline bool read_count(const json_t *json, const char *key, int max, int *value, error *err)
{
    if (is_null(json, key))
        *value = 0;
    return json_field_int(json, key, 0, max, value, err);
}

static inline bool check_step(const char *key, int size, error *err)
{
    return size % SIZE_STEP == 0 ||
           FAIL(err, "%s is %d, which is not a multiple of %d", key, size, SIZE_STEP);
}

static inline bool read_size(const json_t *json, const char *key, int max, int *value, error *err)
{
    return json_field_int(json, key, SIZE_STEP, max, value, err) && check_step(key, *value, err);
}

static inline bool expect_text(const json_t *json, const char *key, const char *wanted, error *err)
{
    const char *text = wanted;
    return json_field_text(json, key, &text, err) &&
           (strcmp(text, wanted) == 0 || FAIL(err, "%s \"%s\" is not supported (%s is)", key, text, wanted));
}
