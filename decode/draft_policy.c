#include "decode/draft_policy.h"

static const float EXPECTED_ACCEPTANCE = 0.85f;
static const float WEIGHT_OF_A_DRAFT = 1.0f / 128;
static const float RECOVERY_PER_STEP = 1.0f / 1024;

draft_policy draft_policy_create(const step_limits *limits, step_costs costs)
{
    return (draft_policy){limits->min_drafts, limits->max_drafts, costs, EXPECTED_ACCEPTANCE};
}

int draft_policy_choose(draft_policy *policy, int n_replies)
{
    int best = policy->min_drafts;
    float best_rate = 0, n_tokens = 0, chance = 1;
    for (int n_drafts = 0; n_drafts <= policy->max_drafts; n_drafts++) {
        n_tokens += chance;
        chance *= policy->acceptance;
        float cost = 1 + policy->costs.draft_pass * (float)n_drafts +
                     policy->costs.row * (float)(n_replies * (1 + n_drafts));
        if (n_drafts >= policy->min_drafts && n_tokens / cost > best_rate) {
            best = n_drafts;
            best_rate = n_tokens / cost;
        }
    }
    /* Without drafts nothing is observed, so the estimate drifts back until they are tried again. */
    if (best == 0)
        policy->acceptance += RECOVERY_PER_STEP * (EXPECTED_ACCEPTANCE - policy->acceptance);
    return best;
}

void draft_policy_observe(draft_policy *policy, int n_verified, int n_accepted)
{
    for (int i = 0; i < n_verified && i <= n_accepted; i++)
        policy->acceptance += WEIGHT_OF_A_DRAFT * ((i < n_accepted ? 1.0f : 0.0f) - policy->acceptance);
}
