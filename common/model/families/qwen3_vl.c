/* Qwen3-VL: Qwen3, with an image encoder that also feeds the first layers (DeepStack). */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) && layer_types_expect(json, "full_attention", err) &&
           grouped_attention_read(json, config, err) && rope_read(json, config, err);
}

/* clang-format off */
const model_family QWEN3_VL_FAMILY = {
    .model_type = "qwen3_vl",
    .architecture = "Qwen3VLForConditionalGeneration",
    .names = {.root = "model.language_model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_GROUPED, .feed_forward = FEED_FORWARD_DENSE},
    .defaults = {
        .vocab = 151936, .width = 4096, .ffn_width = 22016, .n_layers = 32, .max_context = 128000, .norm_eps = 1e-6f,
        .n_heads = 32, .n_kv_heads = 32, .qk_dim = 128, .head_norms = true,
        .rope = {.theta = 500000, .n_row_pairs = 20, .n_column_pairs = 20},
        .vision = {.n_layers = 27, .image_token = 151655, .video_token = 151656},
    },
    .read = read_settings,
    .read_vision = vision_read_with_deepstack,
};
/* clang-format on */
