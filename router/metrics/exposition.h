/* Prometheus's text format, version 0.0.4. Every sample bears the label model_name. */
#pragma once

#include <stdbool.h>

#include "base/buf.h"
#include "router/metrics/histogram.h"

enum { MAX_LABEL_BYTES = 200 };

/* The caller fills in the first three members, and ends with exposition_finish. */
typedef struct {
    buf *out;
    const char *model_name;
    bool with_addresses; /* of workers */
    const char *family;
    buf labels; /* of the next sample */
} exposition;

/* Starts the family to which the following samples belong. `name` must last until the next. */
void exposition_family(exposition *e, const char *name, const char *type, const char *help);

/* For the next sample only. `value` is any bytes; it is cut to MAX_LABEL_BYTES and made UTF-8. */
void exposition_label(exposition *e, const char *name, const char *value);
void exposition_label_number(exposition *e, const char *name, int64_t value);

void exposition_sample(exposition *e, double value);
void exposition_histogram(exposition *e, const histogram *h);

/* Families of one sample. */
void exposition_gauge(exposition *e, const char *name, double value, const char *help);
void exposition_counter(exposition *e, const char *name, double value, const char *help);

void exposition_finish(exposition *e);
