#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/utf8.h"

void error_set(error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int length = vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    if (length >= (int)sizeof err->message)
        err->message[utf8_whole_length((text_span){err->message, sizeof err->message - 1})] = '\0';
}

void error_prefix(error *err, const char *format, ...)
{
    error context, cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    error_set(err, "%s: %s", context.message, cause.message);
}

void check_failed(const char *condition, const char *file, int line)
{
    log_error("internal check failed at %s:%d: %s", file, line, condition);
    abort();
}
