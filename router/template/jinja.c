#include "router/template/jinja.h"

#include "base/macros.h"
#include "router/template/build.h"
#include "router/template/evaluator.h"

struct jinja {
    runtime memory; /* Owns the tree. */
    syntax_tree tree;
    char *source;
};

typedef struct {
    const char *source;
    size_t length;
    syntax_tree *tree;
} compile_job;

typedef struct {
    const syntax_tree *tree;
    const json_t *layers[2]; /* The first that has a name gives its value. */
} render_job;

static void compile(runtime *rt, void *data)
{
    const compile_job *job = data;
    text_check_length(rt, job->length);
    *job->tree = syntax_parse(rt, value_bytes(job->source, job->length));
}

jinja *jinja_compile(const char *source, size_t length, error *err)
{
    jinja *j = xcalloc(1, sizeof *j);
    j->source = xformat("%.*s", (int)length, source);
    if (runtime_try(&j->memory, compile, &(compile_job){source, length, &j->tree}, err))
        return j;
    jinja_free(j);
    return NULL;
}

void jinja_free(jinja *j)
{
    if (!j)
        return;
    runtime_free(&j->memory);
    free(j->source);
    free(j);
}

const char *jinja_source(const jinja *j)
{
    return j->source;
}

static value read_global(runtime *rt, const render_job *job, value name)
{
    for (size_t i = 0; i < COUNT_OF(job->layers); i++) {
        const json_t *given = json_object_getn(job->layers[i], name.text, name.length);
        if (given)
            return value_from_json(rt, given);
    }
    return value_or(builtin_global(name), value_undefined(name));
}

static void render(runtime *rt, void *data)
{
    const render_job *job = data;
    value symbols = job->tree->symbols, *globals = runtime_alloc(rt, symbols.length * sizeof *globals);
    for (size_t i = 0; i < symbols.length; i++)
        globals[i] = job->tree->shadowed[i] ? value_undefined(symbols.items[i])
                                            : read_global(rt, job, symbols.items[i]);
    execute_body(rt, RUNTIME_NEW(rt, scope, .globals = globals), job->tree->body);
}

bool jinja_render(const jinja *j, const json_t *variables, const json_t *defaults, buf *out, error *err)
{
    runtime rt = {0};
    bool ok = runtime_try(&rt, render, &(render_job){&j->tree, {variables, defaults}}, err);
    if (ok)
        buf_append(out, rt.text.data, rt.text.length);
    runtime_free(&rt);
    return ok;
}
