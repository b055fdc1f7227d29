/* The decode role: reserves pages, receives or computes prompts, generates in continuous batches, and
 * moves replies to its peers when told to.
 *
 * When the pool is full, a reply takes the pages of the lowest-ranked one below it, which later computes
 * its prompt and replays its tokens to the same bits. The top-ranked reply always fits, so one always moves.
 */
#pragma once

#include "schedule/role.h"

extern const role_type DECODE_ROLE;
