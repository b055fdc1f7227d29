/* Makes UCX's TCP listen on one given address, and leave routing to the kernel.
 *
 * UCX knows only interfaces. It takes the first address of each, and calls only the peers whose route leaves
 * by it. An alias, a second address or a /32 on lo would then never transfer. No setting changes that, so the
 * program takes the place of the three functions through which UCX asks (symbol interposition). */
#pragma once

#include "base/net.h"

/* Holds for what this thread does with UCX from now on. Returns the name of the address's interface, or NULL
 * if none has it. NULL for `address` restores UCX's own ways. */
const char *ucx_interface_choose(const net_address *address);
