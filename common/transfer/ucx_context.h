/* Starts UCX with Baton's defaults. Any UCX_ variable that the user set wins over them. */
#pragma once

#include <ucp/api/ucp.h>

#include "transfer/carrier.h"

/* Also fills in the carrier's `name`, `routes` and `moves_device`. */
ucp_context_h ucx_context_open(const transfer_config *config, carrier *c, error *err);

bool host_is_loopback(const char *host);
