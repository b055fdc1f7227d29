#include "tests/unit/api/fixture.h"

#include "tests/unit/unit.h"

int fixture_load_model(void **state)
{
    error err;
    served_model_settings settings = {.model = "tests/data/tiny-v3", .names = "tiny,alias"};
    assert_ok(*state = served_model_load(&settings, &err), err);
    return 0;
}

int fixture_free_model(void **state)
{
    served_model_free(*state);
    return 0;
}

json_t *fixture_parse(const char *text)
{
    char *quoted = xstrdup(text);
    for (char *at = quoted; (at = strchr(at, '\''));)
        *at = '"';
    json_error_t why;
    json_t *value = json_loads(quoted, 0, &why);
    if (!value)
        fail_msg("%s: %s", quoted, why.text);
    free(quoted);
    return value;
}

api_request *fixture_try_request(const served_model *m, api_kind kind, const char *extra, api_error *err)
{
    const char *prompt =
        kind == API_CHAT ? "'messages':[{'role':'user','content':'hi'}]" : "'prompt':[5,6,7]";
    char *text = xformat("{%s%s%s}", prompt, *extra ? "," : "", extra);
    json_t *root = fixture_parse(text);
    api_request *request = api_request_read(m, kind, &(fields){.object = root, .err = err});
    json_decref(root);
    free(text);
    return request;
}

api_request *fixture_request(const served_model *m, api_kind kind, const char *extra)
{
    api_error err;
    api_request *request = fixture_try_request(m, kind, extra, &err);
    assert_ok(request, err.text);
    return request;
}

void expect_prompt(const served_model *m, const char *members, const char *part)
{
    enum { FIRST_MARKER = 757, LAST_SPECIAL = 1 };
    api_request *r = fixture_request(m, API_CHAT, members);
    const token_vec *tokens = &r->prompts.items[0].tokens;
    buf text = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        size_t length;
        const char *bytes = tokenizer_bytes(m->tokenizer, tokens->items[i], &length);
        bool added = tokens->items[i] >= FIRST_MARKER || tokens->items[i] <= LAST_SPECIAL;
        buf_format(&text, added ? "«%.*s»" : "%.*s", (int)length, bytes);
    }
    for (char *at = text.data; at && (at = strchr(at, '"'));)
        *at = '\'';
    buf_append_byte(&text, '$');
    assert_contains(text.data, part);
    buf_free(&text);
    api_request_free(r);
}

void expect_thought(const served_model *m, const char *members, thought_state wanted)
{
    api_request *r = fixture_request(m, API_CHAT, members);
    assert_int_equal(r->shape.rules.thought, wanted);
    api_request_free(r);
}
