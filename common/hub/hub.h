/* Finds a model on disk: a folder, or OWNER/NAME in the standard Hugging Face cache. */
#pragma once

#include "base/error.h"

/* The folder that holds the whole model, which the caller frees. Never uses the network. For a hub name
 * that is not downloaded, the error says to run `baton pull`. */
char *hub_locate(const char *model, error *err);
