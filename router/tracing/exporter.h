/* Sends spans to an OpenTelemetry collector, as OTLP/HTTP in JSON, in batches from a thread of its own. A
 * collector that is slow or away costs spans, and never a request. */
#pragma once

#include <stdint.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct exporter exporter;

/* Also reads OTEL_SERVICE_NAME and OTEL_EXPORTER_OTLP_HEADERS. */
exporter *exporter_open(const char *url, error *err);

/* Sends what still waits. */
void exporter_close(exporter *e);

/* Queues one request's spans, which are JSON objects with commas between them. A full queue drops them. */
void exporter_add(exporter *e, const buf *spans);

/* Requests whose spans did not reach the collector. */
uint64_t exporter_count_dropped(const exporter *e);
