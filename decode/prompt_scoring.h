/* Log-probabilities of prompt tokens, which come from the chunks that a decode worker prefills by itself. */
#pragma once

#include "schedule/role.h"

/* Adds scorings for the step's chunks, which are of replies, and shortens or drops chunks to keep within
 * MAX_SCORED_ROWS. */
void prompt_scoring_plan(step *s, const step_limits *limits);

/* Sends the step's scores to their routers. */
void prompt_scoring_commit(const role *r, const step *s);
