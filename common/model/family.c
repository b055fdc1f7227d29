#include "model/family.h"

static const attention *load_attention(const workspace *ws)
{
    switch (ws->config->family) {
    case FAMILY_LLAMA:
        return gqa_load(ws, false);
    case FAMILY_QWEN3:
        return gqa_load(ws, true);
    case FAMILY_DEEPSEEK_V2:
    case FAMILY_DEEPSEEK_V3:
        return mla_load(ws);
    }
    check_failed("a known family", __FILE__, __LINE__);
}

layer family_load_layer(const workspace *ws, int index)
{
    const model_config *c = ws->config;
    layer l;
    weights_enter(ws->weights, "model.layers.%d.", index);
    l.attention_norm = weights_norm(ws->weights, "input_layernorm.weight", c->width);
    l.attention = load_attention(ws);
    l.feed_forward_norm = weights_norm(ws->weights, "post_attention_layernorm.weight", c->width);
    l.feed_forward = model_config_is_moe_layer(c, index) ? moe_load(ws) : mlp_load(ws, "mlp", c->ffn_width);
    return l;
}
