/* Qwen3-MoE: Qwen3's attention, and routed experts without a shared one. */
#include "model/families/family.h"

static bool read_router(const json_t *json, model_config *config, error *err)
{
    return json_field_flag(json, "norm_topk_prob", &config->moe.normalize, err);
}

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) && layer_types_expect(json, "full_attention", err) &&
           windows_refuse(json, err) && grouped_attention_read(json, config, err) &&
           experts_read(json, expert_layers_read_by_step, read_router, config, err) &&
           rope_read(json, config, err);
}

/* clang-format off */
const model_family QWEN3_MOE_FAMILY = {
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .names = {.root = "model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_EXPERTS},
    .defaults = {
        .vocab = 151936, .width = 2048, .ffn_width = 6144, .n_layers = 24, .max_context = 32768, .norm_eps = 1e-6f,
        .n_heads = 32, .n_kv_heads = 4, .head_norms = true,
        .moe = {.n_experts = 128, .n_chosen = 8, .width = 768, .n_groups = 1, .n_kept_groups = 1, .scale = 1},
    },
    .read = read_settings,
};
/* clang-format on */
