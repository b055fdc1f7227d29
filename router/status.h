/* The bodies of the routes that describe the service. */
#pragma once

#include "router/service.h"

void status_write_cluster(const service *s, bool with_addresses, buf *out);
void status_write_models(const service *s, buf *out);
void status_write_model(const service *s, const char *name, buf *out);
