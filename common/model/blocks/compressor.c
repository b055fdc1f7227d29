#include "model/blocks/compressor.h"

#include <stdio.h>

#include "base/macros.h"

enum {
    CHOOSING_ROWS = 256, /* at once, since each needs room to rank every key */
};

struct compressor {
    linear project; /* into [values | gates], then the indexer's, then the weights of its heads */
    compress_op rows, keys;
    select_rows_op select;      /* without heads, there is no indexer */
    int row_offset, key_offset; /* in a page */
};

paged_kv compressor_rows(const workspace *ws)
{
    int width = ws->config->qk_dim, n_plain = ROUND_UP(2 * ws->config->rope.n_pairs, WINDOW_FP8_GROUP);
    return cache_rows(ws, width, fp8_row_of(width - n_plain, WINDOW_FP8_GROUP, n_plain));
}

static int bytes_in_page(paged_kv rows, int ratio)
{
    return CEIL_DIV(PAGE_TOKENS, ratio) * kv_row_bytes(&rows);
}

int compressor_page_bytes(const workspace *ws, int ratio)
{
    return bytes_in_page(compressor_rows(ws), ratio) +
           (ratio == INDEXED_RATIO ? bytes_in_page(indexer_key_rows(ws), ratio) : 0);
}

static paged_kv placed(paged_kv kv, int offset, const workspace *ws, const batch *rows)
{
    kv.cache = (char *)ws->store.base + offset;
    kv.positions = rows->positions;
    kv.tables = rows->tables;
    kv.pages = rows->pages;
    return kv;
}

static void compress(compress_op op, int offset, const workspace *ws, const batch *rows)
{
    op.at = workspace_places(ws, rows);
    op.out = placed(op.out, offset, ws, rows);
    ws->backend->compress(ws->backend, &op);
}

void compressor_project(const compressor *self, const workspace *ws, const batch *rows)
{
    linear_run(ws, &self->project, batch_rows(rows));
}

void compressor_store(const compressor *self, const workspace *ws, const batch *rows)
{
    compress(self->rows, self->row_offset, ws, rows);
    if (self->select.n_heads)
        compress(self->keys, self->key_offset, ws, rows);
}

void compressor_choose(const compressor *self, const workspace *ws, const batch *rows,
                       window_attention_op *op)
{
    op->compressed = placed(self->rows.out, self->row_offset, ws, rows);
    op->chosen = self->select.chosen;
    op->max_chosen = self->select.max_chosen;
    for (size_t first = 0; self->select.n_heads && first < (size_t)batch_rows(rows); first += CHOOSING_ROWS) {
        select_rows_op select = self->select;
        select.keys = placed(self->keys.out, self->key_offset, ws, rows);
        select.keys.positions += first;
        select.keys.tables += first;
        select.q += first * select.q_stride;
        select.weights += first * select.weight_stride;
        select.chosen += first * select.max_chosen;
        select.n_rows = MIN(CHOOSING_ROWS, batch_rows(rows) - (int)first);
        ws->backend->select_rows(ws->backend, &select);
    }
}

void compressor_keep(const compressor *self, const workspace *ws, const batch *rows)
{
    ws->backend->ring_write(ws->backend, &(ring_write_op){workspace_places(ws, rows), self->rows.inputs});
}

/* Completes `op`, and returns where its rows start in a page. */
static int load_pooling(const workspace *ws, const char *prefix, paged_kv rows, int ratio, compress_op *op)
{
    char name[64];
    snprintf(name, sizeof name, "%s.ape", prefix);
    op->bias = weights_floats(ws->weights, name, ratio, (1 + op->overlaps) * rows.row_width);
    snprintf(name, sizeof name, "%s.norm.weight", prefix);
    op->norm = weights_norm(ws->weights, name, rows.row_width);
    op->out = rows;
    op->out.ratio = ratio;
    op->out.page_bytes = ws->plan->piece_bytes;
    int offset = ws->plan->token_bytes;
    ws->plan->token_bytes += bytes_in_page(rows, ratio);
    CHECK(ws->plan->token_bytes <= ws->plan->piece_bytes);
    return offset;
}

static select_rows_op load_selection(const workspace *ws)
{
    const indexer_config *c = &ws->config->indexer;
    int n_rows = MIN(CHOOSING_ROWS, ws->max_rows);
    select_rows_op op = {.n_heads = c->n_heads,
                         .max_chosen = c->n_chosen,
                         .max_keys = CEIL_DIV(ws->max_context, INDEXED_RATIO)};
    op.scratch = weights_scratch(ws->weights, "ranks", sizeof *op.scratch * n_rows * op.max_keys);
    op.chosen = weights_scratch(ws->weights, "chosen", sizeof *op.chosen * ws->max_rows * op.max_chosen);
    op.last_chosen = weights_scratch(ws->weights, "last chosen", sizeof *op.last_chosen * n_rows);
    return op;
}

const compressor *compressor_load(const workspace *ws, int ratio, const bf16 *index_queries, int q_stride)
{
    const model_config *c = ws->config;
    bool indexed = ratio == INDEXED_RATIO;
    cut values = uncut((1 + indexed) * c->qk_dim), keys = uncut(2 * c->indexer.dim);
    linear_part parts[] = {{"attn.compressor.wkv", values, .plain = true},
                           {"attn.compressor.wgate", values, .plain = true},
                           {indexed ? "attn.indexer.compressor.wkv" : NULL, keys, .plain = true},
                           {"attn.indexer.compressor.wgate", keys, .plain = true},
                           {"attn.indexer.weights_proj", uncut(c->indexer.n_heads), .plain = true},
                           {0}};
    int ring_width = 2 * values.count + (indexed ? 2 * keys.count : 0);
    int stride = ring_width + (indexed ? ROUND_UP(c->indexer.n_heads, WIDTH_ALIGN) : 0);
    int n_slots = (1 + indexed) * ratio + MAX_GROUP_ROWS - 1;
    bf16 *projected = workspace_rows(ws, "compressor inputs", ws->max_rows, stride);

    compressor *self = weights_object(ws->weights, sizeof *self);
    self->project = linear_load(ws, parts, uncut(c->width), ws->in, 0, projected);
    self->rows = self->keys = (compress_op){
        .inputs = {(const char *)projected, stride * (int)sizeof(bf16), n_slots,
                   workspace_take_state(ws, n_slots, ring_width * (int)sizeof(bf16))},
        .overlaps = indexed,
        .frequencies = ws->compressed_frequencies,
        .n_pairs = c->rope.n_pairs,
        .eps = c->norm_eps,
    };
    self->row_offset = load_pooling(ws, "attn.compressor", compressor_rows(ws), ratio, &self->rows);
    if (!indexed)
        return self;
    self->keys.first_column = 2 * values.count;
    self->key_offset = load_pooling(ws, "attn.indexer.compressor", indexer_key_rows(ws), ratio, &self->keys);
    self->select = load_selection(ws);
    self->select.q = index_queries;
    self->select.q_stride = q_stride;
    self->select.weights = columns_from(projected, ring_width);
    self->select.weight_stride = stride;
    return self;
}
