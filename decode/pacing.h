/* Fills the rest of a step whose groups are planned: with prompts, and with replays. Streams wait for all of
 * it, so beside them it is held to the rows that fit the stall limit.
 *
 * It goes by the time for each row of the latest such step at about the same depth. That charges fixed costs
 * to the rows, so a step that grows never takes longer than expected, and it needs no model of the device. */
#pragma once

#include "schedule/role.h"

enum { N_PACE_DEPTHS = 16 };

typedef struct {
    double depth, row_ms; /* zeros until measured */
} pace;

/* A zeroed one knows nothing, and begins with the smallest chunks. */
typedef struct {
    pace prompts[N_PACE_DEPTHS], replays[N_PACE_DEPTHS]; /* for each doubling of the depth */
    bool is_pacing;                                      /* the step under way */
} pacer;

/* Both lists are in order of rank. `prompts` is reordered. Sets the role's `has_streams`. */
void pacing_plan(pacer *p, role *r, step *s, sequence_vec *prompts, const sequence_vec *replaying);

/* After every step. */
void pacing_observe(pacer *p, const step_limits *limits, const step *s);
