#include "router/service.h"

const api_error SHUTTING_DOWN = {503, "shutting_down", "", {"the router is shutting down"}};
const api_error NO_WORKER = {503, "no_worker", "", {"no decode worker is ready"}};

uint32_t service_max_context(const service *s)
{
    uint32_t longest = cluster_max_context(control_cluster(s->control));
    return longest ? longest : (uint32_t)s->model->config.max_context;
}

void service_refuse(http_exchange *x, const reply_format *format, const api_error *err)
{
    if (err->status == 429 || err->status == 503)
        http_add_header(x, "Retry-After", "1");
    buf body = {0};
    format->write_error(err, &body);
    http_reply(x, err->status, &body);
    buf_free(&body);
}
