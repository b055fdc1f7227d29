#include "model/blocks/compressor.h"

#include <stdio.h>

#include "base/macros.h"
#include "model/blocks/selection.h"

struct compressor {
    linear project; /* into [values | gates], then the indexer's, then the weights of its heads */
    compress_op rows, keys;
    selection select;           /* without heads, there is no indexer */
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
    if (self->select.op.n_heads)
        compress(self->keys, self->key_offset, ws, rows);
}

void compressor_choose(const compressor *self, const workspace *ws, const batch *rows,
                       sparse_attention_op *op)
{
    op->cached = placed(self->rows.out, self->row_offset, ws, rows);
    op->chosen = self->select.op.chosen;
    op->max_chosen = self->select.op.max_chosen;
    if (self->select.op.n_heads)
        selection_run(&self->select, ws, rows, placed(self->keys.out, self->key_offset, ws, rows), 0,
                      batch_rows(rows));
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
    self->select = selection_load(ws, ratio, ws->max_rows);
    self->select.op.q = index_queries;
    self->select.op.q_stride = q_stride;
    self->select.op.weights = columns_from(projected, ring_width);
    self->select.op.weight_stride = stride;
    return self;
}
