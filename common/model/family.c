#include "model/family.h"

#include <stdio.h>

#define USUAL_NAMES                                                                                          \
    "embed_tokens.weight", "lm_head.weight", "input_layernorm.weight", "post_attention_layernorm.weight",    \
        "mlp", "gate_proj", "up_proj", "down_proj", "gate.e_score_correction_bias"

const tensor_names *family_names(const model_config *config)
{
    static const tensor_names text = {"model.", USUAL_NAMES},
                              with_images = {"model.language_model.", USUAL_NAMES};
    static const tensor_names deepseek_v4 = {
        "",   "embed.weight", "head.weight", "attn_norm.weight", "ffn_norm.weight", "ffn",
        "w1", "w3",           "w2",          "gate.bias"};
    return config->window.size ? &deepseek_v4 : config->vision.n_layers ? &with_images : &text;
}

draft_names family_draft_names(const model_config *config)
{
    if (config->window.size)
        return (draft_names){"mtp.0.", "", "enorm.weight", "hnorm.weight", "norm.weight", "e_proj"};
    if (config->recurrence.n_key_heads)
        return (draft_names){
            "mtp.",        "layers.0.", "pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight",
            "norm.weight", "fc"};
    draft_names names = {"", "", "enorm.weight", "hnorm.weight", "shared_head.norm.weight", "eh_proj"};
    snprintf(names.prefix, sizeof names.prefix, "model.layers.%d.", config->n_layers);
    return names;
}

static const attention *load_attention(const workspace *ws, int index)
{
    const model_config *c = ws->config;
    if (c->window.size)
        return window_load(ws, c->window.ratios[index]);
    if (c->recurrence.in_layer[index])
        return recurrence_load(ws);
    return c->kv_rank ? mla_load(ws) : gqa_load(ws);
}

layer family_load_layer(const workspace *ws, int index)
{
    const model_config *c = ws->config;
    draft_names draft = family_draft_names(c);
    if (index < c->n_layers)
        weights_enter(ws->weights, "%slayers.%d.", ws->names->root, index);
    else
        weights_enter(ws->weights, "%s%s", draft.prefix, draft.layer);
    layer l = {.before_attention = joint_load(ws, ws->names->attention_norm, "hc_attn")};
    workspace for_attention = family_attention_workspace(ws);
    l.attention = load_attention(&for_attention, index);
    l.before_feed_forward = joint_load(ws, ws->names->feed_forward_norm, "hc_ffn");
    l.feed_forward = c->moe.in_layer[index] ? moe_load(ws, c->moe.hashed[index])
                                            : mlp_load(ws, ws->names->feed_forward, c->ffn_width);
    return l;
}

/* Recurrent state cannot be cut up as rows are, and the models that have it are nearly all experts when
 * large. */
int family_attention_ranks(const model_config *config, int n_ranks)
{
    return config->recurrence.n_key_heads ? 1 : n_ranks;
}

workspace family_attention_workspace(const workspace *ws)
{
    workspace own = *ws;
    own.n_ranks = family_attention_ranks(ws->config, ws->n_ranks);
    own.rank %= own.n_ranks;
    return own;
}

int family_piece_bytes(const workspace *ws)
{
    workspace own = family_attention_workspace(ws);
    return ws->config->window.size              ? window_page_bytes(&own)
           : ws->config->recurrence.n_key_heads ? gqa_page_bytes(&own)
                                                : 0;
}

static bool check_share(const char *what, int count, int n_ranks, error *err)
{
    return count % n_ranks == 0 ||
           FAIL(err, "--tp %d does not divide the model's %d %s", n_ranks, count, what);
}

bool model_check_ranks(const model_config *c, int n_ranks, error *err)
{
    if (c->moe.n_experts && c->moe.n_experts < n_ranks)
        return FAIL(err, "--tp %d is more than the model's %d experts", n_ranks, c->moe.n_experts);
    n_ranks = family_attention_ranks(c, n_ranks);
    return check_share("attention heads", c->n_heads, n_ranks, err) &&
           check_share("groups of heads", c->window.n_groups, n_ranks, err) &&
           (n_ranks % c->n_kv_heads == 0 || check_share("KV heads", c->n_kv_heads, n_ranks, err));
}

bool model_has_draft_layer(const model_config *config, const safetensors *files)
{
    draft_names names = family_draft_names(config);
    char name[96];
    snprintf(name, sizeof name, "%s%s.weight", names.prefix, names.project);
    return config->n_draft_layers > 0 && !config->has_other_drafter &&
           (!files || safetensors_has(files, name));
}
