/* Shared by the tests of the template engine. */
#pragma once

#include "router/template/jinja.h"
#include "tests/unit/unit.h"

/* tests/data/templates/NAME.json. The caller owns it. */
json_t *read_fixture(const char *name);

/* Compiles and renders, replacing the contents of `out`. */
bool render_source(const char *source, const json_t *variables, buf *out, error *err);
