#include "decode/prompt_scoring.h"

#include "base/macros.h"
#include "decode/reply.h"

void prompt_scoring_plan(step *s, const step_limits *limits)
{
    int room = MAX_SCORED_ROWS, first_row = 0;
    size_t kept = 0;
    for (size_t i = 0; i < s->chunks.count; i++) {
        step_chunk chunk = s->chunks.items[i];
        const reply *r = (const reply *)chunk.seq;
        /* Each row scores the token after its own. */
        int first = MAX(r->score_from, chunk.first_position + 1);
        int n_wanted =
            r->score_from ? MIN(chunk.first_position + chunk.n_tokens + 1, r->seq.n_prompt) - first : 0;
        int n_scored = MIN(n_wanted, room), n_before = first - 1 - chunk.first_position;
        if (n_scored < n_wanted) {
            n_scored -= limits->whole_pages ? (n_before + n_scored) % PAGE_TOKENS : 0;
            chunk.n_tokens = n_before + n_scored;
        }
        if (n_scored > 0) {
            vec_push(&s->scorings, (step_scoring){.seq = chunk.seq,
                                                  .first_row = first_row + n_before,
                                                  .first_position = first,
                                                  .n_tokens = n_scored,
                                                  .n_top_logprobs = r->sampler.rule.n_top_logprobs});
            room -= n_scored;
        }
        if (chunk.n_tokens)
            s->chunks.items[kept++] = chunk;
        first_row += chunk.n_tokens;
    }
    s->chunks.count = kept;
}

static void send_scores(const role *r, const step_scoring *scoring)
{
    float logprobs[MAX_SCORED_ROWS], top_logprobs[MAX_SCORED_ROWS * MAX_TOP_LOGPROBS];
    int32_t top_tokens[MAX_SCORED_ROWS * MAX_TOP_LOGPROBS];
    Wire__PromptScores out = WIRE__PROMPT_SCORES__INIT;
    out.id = scoring->seq->id;
    out.first_position = scoring->first_position;
    out.logprobs = logprobs;
    out.top_tokens = top_tokens;
    out.top_logprobs = top_logprobs;
    for (const token_scores *row = scoring->scores; row < scoring->scores + scoring->n_tokens; row++) {
        logprobs[out.n_logprobs++] = row->logprob;
        for (int i = 0; i < scoring->n_top_logprobs; i++) {
            top_tokens[out.n_top_tokens++] = row->top_tokens[i];
            top_logprobs[out.n_top_logprobs++] = row->top_logprobs[i];
        }
    }
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_PROMPT_SCORES;
    message.prompt_scores = &out;
    r->setup.io.send(r->setup.io.links, scoring->seq->link, &message);
}

void prompt_scoring_commit(const role *r, const step *s)
{
    for (size_t i = 0; i < s->scorings.count; i++) {
        const step_scoring *scoring = &s->scorings.items[i];
        reply *scored = (reply *)scoring->seq;
        for (int row = 0; row < scoring->n_tokens && !scored->failed; row++)
            if (!scoring->scores[row].finite)
                reply_fail_not_finite(scored, scoring->first_position + row - 1);
        scored->score_from = scored->failed ? 0 : scoring->first_position + scoring->n_tokens;
        if (!scored->failed)
            send_scores(r, scoring);
    }
}
