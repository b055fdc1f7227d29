/* Qwen2 and Qwen2.5: Llama's blocks, with biases on queries, keys and values whatever the file says. */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return layer_types_expect(json, "full_attention", err) &&
           later_windows_refuse(json, config->n_layers, err) && grouped_attention_read(json, config, err) &&
           rope_read(json, config, err);
}

/* clang-format off */
const model_family QWEN2_FAMILY = {
    .model_type = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .names = {.root = "model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_DENSE},
    .defaults = {
        .vocab = 151936, .width = 4096, .ffn_width = 22016, .n_layers = 32, .max_context = 32768, .norm_eps = 1e-6f,
        .n_heads = 32, .n_kv_heads = 32, .attention_bias = true,
    },
    .read = read_settings,
};
/* clang-format on */
