#include "router/cluster/moving.h"

enum {
    MOVES_AT_ONCE = 32, /* from one worker: transfers share its link, and a reply is silent during its own */
    ASK_AGAIN_MS = 500,
};

static void send_pause(cluster *c, generation *g)
{
    attempt_set_pause(g, PAUSING);
    Wire__Pause body = WIRE__PAUSE__INIT;
    body.id = g->id;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_PAUSE;
    message.pause = &body;
    cluster_send(c, g->decode, &message);
}

static void ask_peer(cluster *c, generation *g, const placement_need *need)
{
    g->next.claim = placement_choose_peer(c->placement, &c->workers, need, g->decode, &g->origin);
    g->next.id = cluster_mint_id(c);
    g->next.n_tokens = (uint32_t)g->generated.count;
    g->next.max_tokens = attempt_max_tokens(g, g->next.claim.worker);
    idmap_put(&c->attempts, g->next.id, g);
    Wire__Generate body = WIRE__GENERATE__INIT;
    body.id = g->next.id;
    body.moves_in = true;
    attempt_send_generate(c, g, g->next.claim.worker, body);
}

static void begin_move(cluster *c, generation *g)
{
    placement_need need = attempt_need(c, g);
    if (!placement_has_peer(&c->workers, &need, g->decode))
        return;
    g->decode->n_moves++;
    if (g->decode->status->has_state)
        send_pause(c, g);
    else
        ask_peer(c, g, &need);
}

static void count_moves(cluster *c)
{
    for (size_t i = 0; i < c->workers.count; i++)
        c->workers.items[i]->n_moves = 0;
    for (const generation *g = TAILQ_FIRST(&c->running); g; g = TAILQ_NEXT(g, entry)) {
        if (g->next.claim.worker || g->pause != UNPAUSED)
            g->decode->n_moves++;
        else if (g->prefill && worker_decodes(g->prefill))
            g->prefill->n_moves++;
    }
}

void moving_tick(cluster *c)
{
    count_moves(c);
    for (generation *g = TAILQ_FIRST(&c->running); g; g = TAILQ_NEXT(g, entry)) {
        const worker *peer = g->next.claim.worker;
        if (peer && !worker_is_ready(peer))
            moving_call_off(c, g);
        else if (!peer && g->has_output && g->pause == UNPAUSED && worker_is_draining(g->decode) &&
                 g->decode->n_moves < MOVES_AT_ONCE && c->now_ms >= g->next.not_before_ms)
            begin_move(c, g);
    }
}

void moving_on_paused(cluster *c, const worker *from, uint64_t id)
{
    generation *g = idmap_get(&c->attempts, id);
    if (!g || g->decode != from || g->pause != PAUSING)
        return;
    attempt_set_pause(g, PAUSED);
    placement_need need = attempt_need(c, g);
    if (placement_has_peer(&c->workers, &need, g->decode))
        ask_peer(c, g, &need);
}

bool moving_awaits(const generation *g, const worker *from, uint64_t id)
{
    return g->next.claim.worker == from && g->next.id == id;
}

static void send_move(cluster *c, const generation *g, uint32_t held_pages)
{
    const worker *peer = g->next.claim.worker;
    Wire__Move body = WIRE__MOVE__INIT;
    body.id = g->id;
    body.next_id = g->next.id;
    body.held_pages = held_pages;
    body.decode_worker = peer->id;
    body.transfer_address = peer->status->transfer_address;
    body.n_reserved = g->next.n_tokens;
    body.n_delivered = (uint32_t)g->generated.count;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_MOVE;
    message.move = &body;
    cluster_send(c, g->decode, &message);
}

/* Outputs of the old attempt that are still on their way are ignored, and the peer draws them again. So the
 * two workers' outputs need no order between them. */
void moving_switch(cluster *c, generation *g, uint32_t held_pages)
{
    if (g->generated.count >= g->next.max_tokens) { /* it has outgrown the peer's context meanwhile */
        moving_call_off(c, g);
        return;
    }
    send_move(c, g, held_pages);
    idmap_remove(&c->attempts, g->id);
    g->id = g->next.id;
    g->max_tokens = g->next.max_tokens;
    g->prefill = g->decode;
    g->prefill_claim = g->decode_claim;
    g->decode = g->next.claim.worker;
    g->decode_claim = g->next.claim;
    claim_add_tokens(&g->decode_claim, (int64_t)g->generated.count - g->next.n_tokens);
    g->route.decode = g->decode->id;
    attempt_set_pause(g, UNPAUSED);
    attempt_enter(g, PREFILLING);
    g->has_output = false;
    g->was_moved = true;
    g->next.claim = (claim){0};
}

void moving_call_off(cluster *c, generation *g)
{
    if (!g->next.claim.worker)
        return;
    attempt_send_cancel(c, g->next.claim.worker, g->next.id);
    idmap_remove(&c->attempts, g->next.id);
    claim_release(&g->next.claim);
    g->next.not_before_ms = c->now_ms + ASK_AGAIN_MS;
}
