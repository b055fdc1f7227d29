#include "router/cluster/uploads.h"

#include "base/macros.h"

enum { PIECE_TICK_MS = 1 };

static size_t bytes_of(const generation *g, uint32_t image)
{
    return prompt_image_tokens(&g->request.images->items[image]) * g->request.cell_bytes;
}

bool uploads_start(cluster *c, const generation *g, const worker *to, const Wire__WantPixels *want)
{
    if (!g->request.images || want->image >= g->request.images->count ||
        want->n_bytes != bytes_of(g, want->image))
        return false;
    cluster_wake_within(c, 0);
    for (size_t i = 0; i < c->uploads.count; i++) {
        upload *u = &c->uploads.items[i];
        if (u->attempt == want->id && u->worker == to->id && u->image == want->image) {
            u->n_sent = 0;
            return true;
        }
    }
    vec_push(&c->uploads, (upload){want->id, to->id, want->image, 0});
    return true;
}

/* Returns the piece's size. */
static size_t send_piece(cluster *c, const generation *g, worker *to, upload *u, size_t most)
{
    Wire__Pixels body = WIRE__PIXELS__INIT;
    body.id = u->attempt;
    body.image = u->image;
    body.offset = u->n_sent;
    body.data.len = MIN(most, bytes_of(g, u->image) - u->n_sent);
    body.data.data = g->request.images->items[u->image].pixels + u->n_sent;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_PIXELS;
    message.pixels = &body;
    cluster_send(c, to, &message);
    u->n_sent += body.data.len;
    return body.data.len;
}

void uploads_tick(cluster *c)
{
    size_t room = c->piece_bytes, n_kept = 0;
    for (size_t i = 0; i < c->uploads.count; i++) {
        upload u = c->uploads.items[i];
        const generation *g = idmap_get(&c->attempts, u.attempt);
        worker *to = idmap_get(&c->workers_by_id, u.worker);
        if (!g || !to)
            continue;
        if (room && !to->backlogged)
            room -= send_piece(c, g, to, &u, room);
        if (u.n_sent < bytes_of(g, u.image))
            c->uploads.items[n_kept++] = u;
    }
    c->uploads.count = n_kept;
    if (n_kept)
        cluster_wake_within(c, PIECE_TICK_MS);
}
