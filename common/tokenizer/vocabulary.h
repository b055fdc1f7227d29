/* The ordinary tokens. A file *spells* each of their bytes as one printable character: " a" is "Ġa". */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "base/utf8.h"
#include "base/vec.h"

enum { NO_TOKEN = -1, MAX_TOKEN_ID = (1 << 22) - 1 };

typedef struct {
    uint32_t offset, length; /* in `bytes` */
    bool added, special;
} token_entry;

/* A zeroed one is empty. */
typedef struct {
    json_t *ids; /* by spelling */
    VEC(token_entry) tokens;
    buf bytes;
} vocabulary;

/* Keeps a reference to `ids`, the model's "vocab". */
bool vocabulary_load(vocabulary *v, json_t *ids, error *err);
void vocabulary_free(vocabulary *v);

/* Gives `id` these bytes, whatever it had before. */
void vocabulary_set(vocabulary *v, int32_t id, text_span bytes);

/* These return NO_TOKEN if there is none. */
int32_t vocabulary_find_spelled(const vocabulary *v, text_span spelling);
int32_t vocabulary_find(const vocabulary *v, text_span bytes, buf *scratch);
