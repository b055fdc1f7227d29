/* Qwen3-VL with experts, whose weights transformers always normalises. */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) && layer_types_expect(json, "full_attention", err) &&
           grouped_attention_read(json, config, err) &&
           experts_read(json, expert_layers_read_by_step, NULL, config, err) && rope_read(json, config, err);
}

/* clang-format off */
const model_family QWEN3_VL_MOE_FAMILY = {
    .model_type = "qwen3_vl_moe",
    .architecture = "Qwen3VLMoeForConditionalGeneration",
    .names = {.root = "model.language_model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_EXPERTS},
    .defaults = {
        .vocab = 151936, .width = 2048, .ffn_width = 5632, .n_layers = 24, .max_context = 128000, .norm_eps = 1e-6f,
        .n_heads = 16, .n_kv_heads = 16, .head_norms = true,
        .moe = {.n_experts = 60, .n_chosen = 4, .width = 1408, .n_groups = 1, .n_kept_groups = 1,
                .normalize = true, .scale = 1},
        .rope = {.theta = 500000, .n_row_pairs = 20, .n_column_pairs = 20},
        .vision = {.n_layers = 27, .image_token = 151655, .video_token = 151656},
    },
    .read = read_settings,
    .read_vision = vision_read_with_deepstack,
};
/* clang-format on */
