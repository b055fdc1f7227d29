#include "model/family.h"

layer family_load_layer(const workspace *ws, int index)
{
    const model_config *c = ws->config;
    layer l;
    weights_enter(ws->weights, "model.layers.%d.", index);
    l.attention_norm = weights_norm(ws->weights, "input_layernorm.weight", c->width);
    l.attention = c->kv_rank ? mla_load(ws) : gqa_load(ws);
    l.feed_forward_norm = weights_norm(ws->weights, "post_attention_layernorm.weight", c->width);
    l.feed_forward = c->moe.in_layer[index] ? moe_load(ws) : mlp_load(ws, "mlp", c->ffn_width, false);
    return l;
}
