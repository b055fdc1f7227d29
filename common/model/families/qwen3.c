/* Qwen3: Llama's blocks, with a norm on each query and key. */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) && layer_types_expect(json, "full_attention", err) &&
           later_windows_refuse(json, config->n_layers, err) && grouped_attention_read(json, config, err) &&
           rope_read(json, config, err);
}

/* clang-format off */
const model_family QWEN3_FAMILY = {
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .names = {.root = "model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_DENSE},
    .defaults = {
        .vocab = 151936, .width = 4096, .ffn_width = 22016, .n_layers = 32, .max_context = 32768, .norm_eps = 1e-6f,
        .n_heads = 32, .n_kv_heads = 32, .qk_dim = 128, .head_norms = true,
    },
    .read = read_settings,
};
/* clang-format on */
