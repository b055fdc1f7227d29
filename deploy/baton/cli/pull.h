/* Downloads the files of a model that Baton reads. */
#pragma once

#include "hub/hub.h"

/* As hub_locate_parts, but first downloads a hub model that is not there. */
char *pull_if_missing(hub_source source, hub_parts parts, error *err);
