/* One template in the Jinja language, under the settings of transformers. Immutable once compiled, so any
 * number of threads may render at once. Each needs 1 MiB of stack. */
#pragma once

#include <jansson.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct jinja jinja;

/* Does not keep `source`. */
jinja *jinja_compile(const char *source, size_t length, error *err);
void jinja_free(jinja *j);
const char *jinja_source(const jinja *j);

/* Appends to `out`, or leaves it alone on failure. `variables` hide `defaults`; each is an object or NULL. */
bool jinja_render(const jinja *j, const json_t *variables, const json_t *defaults, buf *out, error *err);
