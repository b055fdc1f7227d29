/* What layers are built from. Private to this folder. */
#pragma once

#include "model/model.h"
#include "model/weights.h"

/* What every block of one model shares. */
typedef struct {
    backend *backend;
    weights *weights;
    const model_config *config;
    int max_rows, max_decode_rows, max_context;
    bool fp8_kv;
    bf16 *in, *out;      /* [max_rows, width]: a block reads its normalised input, and writes its addend */
    const float *angles; /* of the pass under way */
} workspace;

/* Activations [n_rows, width], shared between layers by name. */
bf16 *workspace_rows(const workspace *ws, const char *name, int n_rows, int width);

/* `rows + n_columns`; while a model is only being measured, its buffers are NULL. */
static inline bf16 *columns_from(bf16 *rows, int n_columns)
{
    return rows ? rows + n_columns : NULL;
}

/* A product between fixed buffers, with an optional bias. */
typedef struct {
    matmul_op product;
    const float *bias;
} linear;

/* One nn.Linear of the checkpoint, named without ".weight". */
typedef struct {
    const char *name;
    int n_out;
    bool biased;
} linear_part;

/* Stacks `parts`, which ends with a NULL name, into one product; each part's columns are rounded up to
 * WIDTH_ALIGN. `in` has rows of `in_stride`, or 0 for dense ones. `out` is dense. */
linear linear_load(const workspace *ws, const linear_part *parts, int n_in, const bf16 *in, int in_stride,
                   bf16 *out);

/* `product.n_rows` is the most rows that it will be run on. */
linear linear_of(const workspace *ws, matmul_op product);
void linear_run(const workspace *ws, const linear *l, int n_rows);

typedef struct attention attention;
struct attention {
    paged_kv cache; /* only how its rows lie */
    /* Projects `ws->in`, writes KV and prepares queries. */
    void (*store)(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv);
    /* After `store`: attends, and projects into `ws->out`. */
    void (*attend)(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv);
};

typedef struct feed_forward feed_forward;
struct feed_forward {
    void (*run)(const feed_forward *f, const workspace *ws, int n_rows);
};

/* Loaders read the tensors of the layer that `ws->weights` has entered. */
const attention *gqa_load(const workspace *ws);
const attention *mla_load(const workspace *ws);
const feed_forward *mlp_load(const workspace *ws, const char *name, int inner_width, bool follows_router);
const feed_forward *moe_load(const workspace *ws);

/* Rows of `width` channels, which lie as `fp8` says if KV is kept in FP8. */
static inline paged_kv cache_rows(const workspace *ws, int width, fp8_row fp8)
{
    return (paged_kv){.row_width = width, .fp8 = ws->fp8_kv ? fp8 : (fp8_row){0}};
}

/* The one call that writes KV: completes `op`, of which a block gives the spans and the kind of pairs. */
void attention_write_kv(const workspace *ws, const batch *rows, const paged_kv *kv, kv_write_op op);

/* Narrow an operation over all rows, with queries in `q` and results in `out`, to the rows of one role. */
attention_op attention_for_decode(const workspace *ws, const batch *rows, const paged_kv *kv,
                                  attention_op op);
attention_op attention_for_prompts(const workspace *ws, const batch *rows, const paged_kv *kv,
                                   attention_op op);

static inline int batch_rows(const batch *rows)
{
    return rows->n_decode_rows + rows->n_prompt_rows;
}
