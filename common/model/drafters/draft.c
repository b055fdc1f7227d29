#include "model/drafters/draft.h"

#include <stdio.h>

enum { STREAM_ROWS = 1 + N_STREAMS }; /* a hidden row, taken as rows of the model's width */

draft_root draft_root_of(const model_config *config)
{
    const tensor_names *names = config->names;
    draft_root root;
    if (names->draft.root)
        snprintf(root.text, sizeof root.text, "%s", names->draft.root);
    else
        snprintf(root.text, sizeof root.text, "%slayers.%d.", names->root, config->n_layers);
    return root;
}

bool model_has_draft_layer(const model_config *config, const safetensors *files)
{
    if (!config->n_draft_layers || config->has_other_drafter)
        return false;
    char name[96];
    snprintf(name, sizeof name, "%s%s.weight", draft_root_of(config).text, config->names->draft.project);
    return !files || safetensors_has(files, name);
}

/* Each stream is projected by itself, and the embedding added to all. */
static void load_for_streams(const workspace *ws, draft_module *d, const char *project)
{
    cut width = uncut(ws->config->width);
    workspace by_stream = *ws;
    by_stream.max_rows *= STREAM_ROWS;
    bf16 *seeds = workspace_rows(ws, "seeds", by_stream.max_rows, width.count);
    d->chosen_seeds = workspace_rows(ws, "chosen seeds", ws->max_decode_rows, STREAM_ROWS * width.count);
    d->embedding_norm.out = ws->in;
    d->embedding_norm.coded = ws->coded_in;
    d->hidden_norm.out = workspace_rows(ws, "joined", by_stream.max_rows, width.count);
    d->project = linear_load(ws, (linear_part[]){{project, width}, {0}}, width, ws->in, 0, ws->out);
    d->project_streams =
        linear_load(&by_stream, (linear_part[]){{ws->names->draft.project_streams, width}, {0}}, width,
                    d->hidden_norm.out, 0, seeds);
}

static void load_side_by_side(const workspace *ws, draft_module *d, const char *project)
{
    int width = ws->config->width;
    bf16 *joined = workspace_rows(ws, "joined", ws->max_rows, 2 * width);
    d->embedding_norm.out = joined;
    d->hidden_norm.out = columns_from(joined, width);
    d->embedding_norm.out_stride = d->hidden_norm.out_stride = 2 * width;
    d->project =
        linear_load(ws, (linear_part[]){{project, uncut(width)}, {0}}, uncut(2 * width), joined, 0, ws->out);
}

draft_module draft_load(const workspace *ws, bf16 *hidden, int hidden_width)
{
    int width = ws->config->width;
    draft_names names = ws->names->draft;
    norm_op norm = {
        .in = ws->out, .width = width, .in_stride = width, .out_stride = width, .eps = ws->config->norm_eps};
    draft_module d = {norm, norm, .chosen = workspace_rows(ws, "chosen", ws->max_decode_rows, width)};
    weights_enter(ws->weights, "%s", draft_root_of(ws->config).text);
    d.embedding_norm.weight = workspace_norm(ws, names.embedding_norm, width);
    d.hidden_norm.weight = workspace_norm(ws, names.hidden_norm, width);
    d.last = joint_load_last(ws, names.final_norm, hidden, hidden_width);
    (hidden_width > width ? load_for_streams : load_side_by_side)(ws, &d, names.project);
    return d;
}

const bf16 *draft_join(const draft_module *d, const workspace *ws, const bf16 *hidden, int n_rows)
{
    bool has_streams = d->project_streams.product.weights != NULL;
    norm_op of_embedding = d->embedding_norm, of_hidden = d->hidden_norm;
    of_embedding.n_rows = n_rows;
    of_hidden.n_rows = has_streams ? n_rows * STREAM_ROWS : n_rows;
    of_hidden.in = hidden;
    ws->backend->norm(ws->backend, &of_embedding);
    ws->backend->norm(ws->backend, &of_hidden);
    linear_run(ws, &d->project, n_rows);
    if (has_streams)
        linear_run(ws, &d->project_streams, of_hidden.n_rows);
    return d->project_streams.product.out;
}

const bf16 *draft_choose(const draft_module *d, const workspace *ws, const int32_t *rows, int n_rows)
{
    int row_bytes = ws->config->width * (int)sizeof(bf16);
    copy_rows_op copy = {
        .in = ws->out, .out = d->chosen, .from = rows, .n_rows = n_rows, .row_bytes = row_bytes};
    ws->backend->copy_rows(ws->backend, &copy);
    if (d->chosen_seeds) {
        copy.in = d->project_streams.product.out;
        copy.out = d->chosen_seeds;
        copy.row_bytes *= STREAM_ROWS;
        ws->backend->copy_rows(ws->backend, &copy);
    }
    return d->chosen_seeds;
}
