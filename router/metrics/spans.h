/* A finished request as OpenTelemetry spans: one for the whole, and one inside it for each stage. */
#pragma once

#include "router/metrics/summary.h"

/* Appends OTLP's JSON objects, with commas between them. */
void spans_write(const request_summary *s, const char *model_name, buf *out);
