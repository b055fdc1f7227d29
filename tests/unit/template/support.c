#include "tests/unit/template/support.h"

#include "tests/unit/scratch.h"

json_t *read_fixture(const char *name)
{
    char *path = xformat("tests/data/templates/%s.json", name);
    json_t *fixture = fixture_json(path);
    free(path);
    assert_true(json_array_size(json_object_get(fixture, "cases")) > 0);
    return fixture;
}

bool render_source(const char *source, const json_t *variables, buf *out, error *err)
{
    buf_truncate(out, 0);
    jinja *j = jinja_compile(source, strlen(source), err);
    bool ok = j && jinja_render(j, variables, NULL, out, err);
    jinja_free(j);
    return ok;
}
