/* A checkpoint's chat template, rendered as transformers renders it. Immutable once loaded, so any number
 * of threads may render at once. */
#pragma once

#include <jansson.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct chat_template chat_template;

/* Reads `override_path` if given, else chat_template.jinja, else the template in tokenizer_config.json.
 * Succeeds with *out NULL when the checkpoint has none. Syntax that is not supported fails here, by name and
 * line. */
bool chat_template_load(const char *model_dir, const char *override_path, chat_template **out, error *err);

/* From a `source` that is part of the program. Every render sees the members of `variables`. */
chat_template *chat_template_create(const char *source, const json_t *variables);
void chat_template_free(chat_template *t);

/* `variables` is an object: `messages`, `tools`, `add_generation_prompt` and whatever else the request adds.
 * The tokenizer's special tokens (`bos_token`, ...) are added to it. Steps, depth, memory and output are
 * bounded. A failure, `raise_exception` included, is the request's fault. */
bool chat_template_render(const chat_template *t, const json_t *variables, buf *out, error *err);

/* The checkpoint's or the flag's text, or NULL for a template that is part of the program. */
const char *chat_template_source(const chat_template *t);
