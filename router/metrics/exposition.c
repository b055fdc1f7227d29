#include "router/metrics/exposition.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

void exposition_family(exposition *e, const char *name, const char *type, const char *help)
{
    e->family = name;
    buf_format(e->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void append_label(buf *labels, const char *name, const char *value)
{
    buf text = {0};
    utf8_repair(value, strnlen(value, MAX_LABEL_BYTES), &text);
    buf_format(labels, "%s%s=\"", labels->length ? "," : "", name);
    for (const char *c = buf_text(&text); *c; c++) {
        if (strchr("\\\"\n", *c))
            buf_append_byte(labels, '\\');
        buf_append_byte(labels, *c == '\n' ? 'n' : *c);
    }
    buf_append_byte(labels, '"');
    buf_free(&text);
}

static void begin_labels(exposition *e)
{
    if (!e->labels.length)
        append_label(&e->labels, "model_name", e->model_name);
}

void exposition_label(exposition *e, const char *name, const char *value)
{
    begin_labels(e);
    append_label(&e->labels, name, value);
}

void exposition_label_number(exposition *e, const char *name, int64_t value)
{
    begin_labels(e);
    buf_format(&e->labels, ",%s=\"%" PRId64 "\"", name, value);
}

static void write_line(exposition *e, const char *suffix, const char *last_label, double value)
{
    begin_labels(e);
    buf_format(e->out, "%s%s{%s%s} %.16g\n", e->family, suffix, e->labels.data, last_label, value);
}

void exposition_sample(exposition *e, double value)
{
    write_line(e, "", "", value);
    buf_truncate(&e->labels, 0);
}

/* Prometheus 2 compares `le` as text, so bounds are spelt as vLLM's client library spells them: "1.0". */
static void write_bucket(exposition *e, double bound, uint64_t count)
{
    char number[24], label[40];
    snprintf(number, sizeof number, "%g", bound);
    snprintf(label, sizeof label, ",le=\"%s%s\"", number, strpbrk(number, ".e") ? "" : ".0");
    write_line(e, "_bucket", label, (double)count);
}

void exposition_histogram(exposition *e, const histogram *h)
{
    double per_unit = (double)h->scale.per_unit;
    uint64_t count = 0;
    for (size_t i = 0; i < h->scale.n_bounds; i++)
        write_bucket(e, (double)h->scale.bounds[i] / per_unit, count += h->counts[i]);
    count += h->counts[h->scale.n_bounds];
    write_line(e, "_bucket", ",le=\"+Inf\"", (double)count);
    write_line(e, "_sum", "", (double)h->sum / per_unit);
    write_line(e, "_count", "", (double)count);
    buf_truncate(&e->labels, 0);
}

void exposition_gauge(exposition *e, const char *name, double value, const char *help)
{
    exposition_family(e, name, "gauge", help);
    exposition_sample(e, value);
}

void exposition_counter(exposition *e, const char *name, double value, const char *help)
{
    exposition_family(e, name, "counter", help);
    exposition_sample(e, value);
}

void exposition_finish(exposition *e)
{
    buf_free(&e->labels);
}
