/* Starts UCX with Baton's defaults. Any UCX_ variable that the user set wins over them. */
#pragma once

#include <ucp/api/ucp.h>

#include "transfer/carrier.h"

/* Also fills in the carrier's `name`, `routes` and `moves_device`. */
ucp_context_h ucx_context_open(const transfer_config *config, carrier *c, error *err);

/* Before the process has other threads. Fails if RDMA would be used, and could not lock its memory. */
bool ucx_prepare(const char *host, error *err);
