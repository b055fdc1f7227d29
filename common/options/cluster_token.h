/* The flags that keep strangers out of a cluster. */
#pragma once

#include "options/options.h"

/* Sets `cluster_key` from the token or its file, and refuses to listen beyond loopback without one. */
bool cluster_token_apply(options *o, error *err);
