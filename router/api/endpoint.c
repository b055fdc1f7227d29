#include "router/api/endpoint.h"

#include "router/api/budget.h"
#include "router/api/tokenize.h"

const api_endpoint CHAT_ENDPOINT = {.kind = API_CHAT, .format = &OPENAI_FORMAT};
const api_endpoint TEXT_ENDPOINT = {.kind = API_TEXT, .format = &OPENAI_FORMAT};
const api_endpoint TOKENIZE_ENDPOINT = {
    .read_prompt = api_tokenize, .report = api_report_tokens, .format = &OPENAI_FORMAT};
const api_endpoint DETOKENIZE_ENDPOINT = {.answer = api_detokenize, .format = &OPENAI_FORMAT};

void api_reading_free(api_reading *reading)
{
    api_request_free(reading->request);
    prompt_free(&reading->reported);
    buf_free(&reading->answer);
    *reading = (api_reading){0};
}

bool api_endpoint_place_images(const api_endpoint *e, const served_model *m, uint32_t max_context,
                               api_reading *reading, api_error *err)
{
    api_prompt *prompt = api_reading_prompt(reading);
    if (!images_place(m, &prompt->images, &prompt->tokens, err))
        return false;
    if (e->report)
        e->report(&prompt->tokens, max_context, &reading->answer);
    return true;
}

static bool read_translated(const api_endpoint *e, const served_model *m, const fields *request,
                            uint32_t max_context, api_reading *out)
{
    if (e->answer)
        return e->answer(m, request, &out->answer);
    if (!e->report)
        return (out->request = api_request_read(m, e->kind, request)) != NULL;
    if (!e->read_prompt(m, request, &out->reported))
        return false;
    if (!out->reported.images.sources.count)
        e->report(&out->reported.tokens, max_context, &out->answer);
    return true;
}

bool api_endpoint_read(const api_endpoint *e, const served_model *m, const buf *body, uint32_t max_context,
                       api_reading *out, api_error *err)
{
    json_t *root = fields_parse(body, err), *kept = NULL;
    if (root && e->translate) {
        json_t *translated = e->translate(m, &(fields){.object = root, .err = err}, &kept);
        json_decref(root);
        root = translated;
    }
    fields request = {.object = root, .err = err};
    bool ok = root && read_translated(e, m, &request, max_context, out);
    if (out->request) {
        out->request->kept = json_incref(kept);
        budget_measure(out->request, m->tokenizer);
    }
    json_decref(kept);
    json_decref(root);
    return ok;
}
