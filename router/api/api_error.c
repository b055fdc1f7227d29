#include "router/api/api_error.h"

#include <stdarg.h>
#include <stdio.h>

#include "router/text/json_out.h"

void api_error_set(api_error *err, int status, const char *code, const char *param, const char *format, ...)
{
    err->status = status;
    err->code = code;
    snprintf(err->param, sizeof err->param, "%s", param);
    va_list args;
    va_start(args, format);
    vsnprintf(err->text.message, sizeof err->text.message, format, args);
    va_end(args);
}

static const char *type_of(int status)
{
    if (status == 401)
        return "authentication_error";
    if (status == 429)
        return "rate_limit_error";
    return status < 500 ? "invalid_request_error" : "server_error";
}

void api_error_write(const api_error *err, buf *out)
{
    buf_append_text(out, "{\"error\":{\"message\":");
    json_out_text(out, err->text.message);
    buf_format(out, ",\"type\":\"%s\",\"param\":", type_of(err->status));
    json_out_text(out, *err->param ? err->param : NULL);
    buf_append_text(out, ",\"code\":");
    json_out_text(out, err->code);
    buf_append_text(out, "}}");
}
