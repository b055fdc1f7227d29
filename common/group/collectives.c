#include "base/macros.h"
#include "group/collectives_parts.h"

/* Through windows, nobody counts before rows travel, so there must be room for all to choose one owner. */
enum { MAX_MAPPED_PICKS = 131072 };

/* Messages are sorted by expert, so that several rounds still read each expert's weights about once. */
enum { MAX_MESSAGE_PICKS = 8192 };

int collectives_round_rows(const collectives_shape *shape)
{
    return MIN(shape->max_rows, MAX_MAPPED_PICKS / (shape->n_peers * shape->n_chosen));
}

int messages_pair_rows(const collectives_shape *shape)
{
    return CEIL_DIV(MIN(shape->max_rows * shape->n_chosen, MAX_MESSAGE_PICKS), shape->n_peers);
}

guest_limits collectives_guests(const collectives_shape *shape)
{
    int n_rows =
        shape->n_peers * (shape->is_mapped ? collectives_round_rows(shape) : messages_pair_rows(shape));
    return (guest_limits){.n_rows = n_rows, .n_picks = n_rows * (shape->is_mapped ? shape->n_chosen : 1)};
}

size_t collectives_device_bytes(const collectives_shape *shape)
{
    return shape->n_peers < 2 ? 0 : shape->is_mapped ? mapped_bytes(shape) : messages_bytes(shape);
}

collectives *collectives_open(ranks *peers, backend *b, const collectives_shape *shape, bool shares_gpu,
                              error *err)
{
    CHECK(shape->n_peers == ranks_count(peers));
    collectives common = {
        .peers = peers, .backend = b, .shape = *shape, .waited_ns = b->alloc_host(b, sizeof(int64_t))};
    CHECK(common.waited_ns);
    collectives *c = shape->is_mapped ? mapped_open(&common, shares_gpu, err) : messages_open(&common, err);
    if (!c)
        b->release_host(b, common.waited_ns);
    return c;
}

void collectives_close(collectives *c)
{
    if (!c)
        return;
    c->backend->release_host(c->backend, c->waited_ns);
    c->close(c);
}

item_slice slice_of(size_t n_items, int peer, int n_peers)
{
    size_t size = ROUND_UP(CEIL_DIV(n_items, (size_t)n_peers), WIDTH_ALIGN),
           first = MIN(peer * size, n_items);
    return (item_slice){.first = first, .count = MIN(size, n_items - first)};
}

bool sends_codes(const collectives *c, const expert_layer *layer)
{
    return c->backend->group->pack_codes && layer->op.coded_in.codes && layer->op.gate_up->format.fp8_inputs;
}

void combine_results(const collectives *c, const expert_layer *layer, const bf16 *const *results,
                     int first_row, int n_rows)
{
    const moe_experts_op *op = &layer->op;
    size_t first_item = (size_t)first_row * c->shape.width;
    c->backend->moe_combine(
        c->backend,
        &(moe_combine_op){.results = results,
                          .weights = op->weights + (size_t)first_row * op->n_chosen,
                          .shared = op->shared ? op->shared + first_item : NULL,
                          .shared_weights = op->shared_weights ? op->shared_weights + first_row : NULL,
                          .out = op->out + first_item,
                          .n_rows = n_rows,
                          .n_chosen = op->n_chosen,
                          .width = c->shape.width});
}

moe_guests_op guests_for(const expert_layer *layer, const void *rows, int32_t *ids, void *results, int n_rows,
                         int n_chosen)
{
    moe_guests_op op = {.experts = layer->op, .n_likely_picks = n_rows * n_chosen};
    op.experts.in = rows;
    op.experts.coded_in = (coded_rows){0};
    op.experts.ids = ids;
    op.experts.first_expert = 1;
    op.experts.out = results;
    op.experts.n_rows = n_rows;
    op.experts.n_chosen = n_chosen;
    return op;
}

void spread_parts(const collectives *c, const gather_op *op, const char *parts, int first_row, int n_rows)
{
    int n_peers = c->shape.n_peers;
    copies_op spread = {
        .n_copies = n_peers, .n_rows = n_rows, .from_step = op->bytes, .to_step = n_peers * op->bytes};
    for (int peer = 0; peer < n_peers; peer++) {
        spread.copies[peer].from = peer ? parts + (size_t)(peer - 1) * n_rows * op->bytes
                                        : (const char *)op->part + first_row * op->bytes;
        spread.copies[peer].to = (char *)op->whole + ((size_t)first_row * n_peers + peer) * op->bytes;
        spread.copies[peer].bytes = op->bytes;
    }
    c->backend->group->copy(c->backend, &spread);
}
