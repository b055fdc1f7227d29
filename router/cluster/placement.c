#include "router/cluster/placement.h"

static bool of_class(const worker *w, const char *numeric_class)
{
    return !strcmp(w->status->numeric_class, numeric_class);
}

/* The smaller drawback wins, then the smaller load, then the longer wait for a turn. */
typedef struct {
    worker *worker;
    int drawback;
} candidate;

static void consider(candidate *best, worker *w, int drawback)
{
    const worker *rival = best->worker;
    bool better = true;
    if (rival && drawback != best->drawback)
        better = drawback < best->drawback;
    else if (rival && w->n_requests != rival->n_requests)
        better = w->n_requests < rival->n_requests;
    else if (rival)
        better = w->last_turn < rival->last_turn;
    if (better)
        *best = (candidate){w, drawback};
}

static worker *take_turn(placement *p, worker *w)
{
    if (w)
        w->last_turn = ++p->turn;
    return w;
}

static worker *choose_decode(placement *p, const worker_vec *workers, const placement_need *need)
{
    candidate best = {0};
    for (size_t i = 0; i < workers->count; i++) {
        worker *w = workers->items[i];
        if (!worker_decodes(w) || !worker_is_ready(w) || w->status->max_context < need->n_context)
            continue;
        bool other_class = need->decode_class && !of_class(w, need->decode_class);
        consider(&best, w, 2 * (w->id == need->failed_decode) + other_class);
    }
    return take_turn(p, best.worker);
}

static worker *choose_prefill(placement *p, const worker_vec *workers, const placement_need *need,
                              const worker *decode)
{
    const char *wanted_class = need->prompt_class ? need->prompt_class : decode->status->numeric_class;
    candidate best = {0};
    for (size_t i = 0; i < workers->count; i++) {
        worker *w = workers->items[i];
        if (!worker_decodes(w) && worker_is_ready(w) && w->layout_group == decode->layout_group &&
            w->status->max_context >= need->n_prompt && w->id != need->failed_prefill)
            consider(&best, w, !of_class(w, wanted_class));
    }
    return take_turn(p, best.worker);
}

static bool may_split(const placement *p, const placement_need *need)
{
    if (need->local_only || p->split == SPLIT_NEVER)
        return false;
    return p->split == SPLIT_ALWAYS || need->n_prompt > AUTO_LOCAL_TOKENS;
}

placement_choice placement_choose(placement *p, const worker_vec *workers, const placement_need *need)
{
    placement_choice choice = {choose_decode(p, workers, need), NULL, UINT32_MAX, ""};
    if (choice.decode && may_split(p, need))
        choice.prefill = choose_prefill(p, workers, need, choice.decode);
    if (!choice.prefill)
        return choice;
    if (of_class(choice.prefill, choice.decode->status->numeric_class)) {
        choice.local_limit = p->split == SPLIT_AUTO ? AUTO_LOCAL_TOKENS : 0;
    } else {
        /* Pages keyed as another class's must never be computed here. */
        choice.local_limit = 0;
        choice.foreign_class = choice.prefill->status->numeric_class;
    }
    return choice;
}
