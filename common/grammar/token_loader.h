/* Reads a tokenizer.json and indexes its tokens on a thread of its own, while the model loads. One owner. */
#pragma once

#include "grammar/token_index.h"

typedef struct token_loader token_loader;

token_loader *token_loader_start(const char *path, int vocab);

/* Waits for the index, which the loader owns. NULL if the file is no good. */
const token_index *token_loader_wait(token_loader *loader, error *err);

void token_loader_free(token_loader *loader);
