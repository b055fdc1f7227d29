/* Reads a checkpoint's settings, as the family that its model_type names. */
#pragma once

#include "checkpoint/config.h"

/* Refuses by name whatever Baton would compute wrongly: architectures, activations, sliding windows in a
 * family without them, other quantisation, and a hidden, head, rank or rotary size that is no multiple of 8.
 */
bool model_config_load(const char *model_dir, const char *overrides, model_config *config, error *err);
