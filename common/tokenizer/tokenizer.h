/* Byte-level BPE from a tokenizer.json. Immutable once loaded, so any number of threads may use it. */
#pragma once

#include "base/error.h"
#include "base/vec.h"

typedef struct tokenizer tokenizer;

/* Refuses, by name, any component that it would not apply exactly as `tokenizers` does. */
tokenizer *tokenizer_load(const char *path, error *err);
void tokenizer_free(tokenizer *t);

/* Appends the ids of `text`, which may hold NUL. `add_special` applies the post-processor (a leading BOS,
 * say). Fails on text that is not UTF-8. Time is close to linear in `length` for any input. */
bool tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special, token_vec *ids,
                      error *err);

/* The raw bytes of a token, which need not be whole characters. Empty for an id that has no token. */
const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length);

bool tokenizer_is_special(const tokenizer *t, int32_t id);

/* The id of the added or ordinary token with exactly this text, or -1. */
int32_t tokenizer_find(const tokenizer *t, const char *text, size_t length);

/* One more than the highest id. */
int32_t tokenizer_size(const tokenizer *t);
