#include "router/api/endpoint.h"

#include "router/api/tokenize.h"

const api_endpoint CHAT_ENDPOINT = {.kind = API_CHAT, .format = &OPENAI_FORMAT};
const api_endpoint TEXT_ENDPOINT = {.kind = API_TEXT, .format = &OPENAI_FORMAT};
const api_endpoint TOKENIZE_ENDPOINT = {.answer = api_tokenize, .format = &OPENAI_FORMAT};
const api_endpoint DETOKENIZE_ENDPOINT = {.answer = api_detokenize, .format = &OPENAI_FORMAT};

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
    bool ok = root && (e->answer ? e->answer(m, &request, max_context, &out->answer)
                                 : (out->request = api_request_read(m, e->kind, &request)) != NULL);
    if (out->request)
        out->request->kept = json_incref(kept);
    json_decref(kept);
    json_decref(root);
    return ok;
}
