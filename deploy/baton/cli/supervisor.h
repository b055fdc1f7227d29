/* Starts the processes of a local cluster, keeps them running, and stops them. */
#pragma once

#include "deploy/baton/cli/child.h"
#include "deploy/baton/client/api.h"

/* Runs until a signal asks it to stop, and reaps every child. `children[0]` is the router, which `router`
 * talks to; `on_ready` is called once. If a child fails to start, returns false, leaving `err` empty when the
 * child's own last line has said why. */
bool supervise(child *children, size_t n_children, api_client *router, void (*on_ready)(api_client *router),
               error *err);
