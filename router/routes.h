/* The table of routes, and who may use them. */
#pragma once

#include "router/service.h"

/* An http_handler whose context is the service. */
void routes_handle(void *context, http_exchange *x);
