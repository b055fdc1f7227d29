/* Llama: grouped-query attention and a dense SwiGLU block. */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) &&
           json_field_flag(json, "mlp_bias", &config->mlp_bias, err) &&
           layer_types_expect(json, "full_attention", err) && grouped_attention_read(json, config, err) &&
           rope_read(json, config, err);
}

/* clang-format off */
const model_family LLAMA_FAMILY = {
    .model_type = "llama",
    .architecture = "LlamaForCausalLM",
    .names = {.root = "model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_DENSE},
    .defaults = {
        .vocab = 32000, .width = 4096, .ffn_width = 11008, .n_layers = 32, .max_context = 2048, .norm_eps = 1e-6f,
        .n_heads = 32, .eos_tokens = {2}, .n_eos_tokens = 1,
    },
    .read = read_settings,
};
/* clang-format on */
