/* An error as clients see it. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

typedef struct {
    int status;
    const char *code; /* a constant, or NULL */
    char param[128];  /* the field at fault, or empty */
    error text;
} api_error;

void api_error_set(api_error *err, int status, const char *code, const char *param, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

#define API_FAIL(...) (api_error_set(__VA_ARGS__), false)

/* Appends {"error": {...}}. */
void api_error_write(const api_error *err, buf *out);
