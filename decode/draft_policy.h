/* How many drafts a step makes: the number that promises the most tokens for the time, given the batch and
 * how often drafts have been accepted lately. */
#pragma once

#include "schedule/role.h"

typedef struct {
    int min_drafts, max_drafts;
    step_costs costs;
    float acceptance; /* of a draft whose predecessors were accepted */
} draft_policy;

draft_policy draft_policy_create(const step_limits *limits, step_costs costs);

/* Once a step. */
int draft_policy_choose(draft_policy *policy, int n_replies);

void draft_policy_observe(draft_policy *policy, int n_verified, int n_accepted);
