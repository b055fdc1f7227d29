/* The router: one loop for clients, workers, timers and signals. */
#pragma once

#include "options/options.h"

typedef struct router router;

/* Loads the model's description and listens. `o` outlives the router. */
router *router_open(const options *o, error *err);

/* Serves until SIGTERM or SIGINT, then finishes open replies. False if a second signal cut that short. */
bool router_run(router *r);

void router_close(router *r);
