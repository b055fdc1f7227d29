/* The supported families. Their defaults are those of transformers' config classes. */
#include <strings.h>

#include "base/buf.h"
#include "base/macros.h"
#include "checkpoint/config_parts.h"

typedef struct {
    const char *architecture;
    model_config defaults;
} family;

/* clang-format off */
#define DEEPSEEK_V3_SIZES                                                                                    \
    .vocab = 129280, .width = 7168, .ffn_width = 18432, .n_layers = 61, .norm_eps = 1e-6f, .n_heads = 128,   \
    .qk_dim = 192, .v_dim = 128, .q_rank = 1536, .kv_rank = 512, .eos_tokens = {1}, .n_eos_tokens = 1,       \
    .moe = {.n_experts = 256, .n_chosen = 8, .n_shared = 1, .width = 2048, .n_groups = 8, .n_kept_groups = 4,\
            .first_layer = 3, .scores = SCORES_SIGMOID, .normalize = true, .scale = 2.5f}

#define QWEN_VISION(image) .vision = {.n_layers = 27, .image_token = (image), .video_token = (image) + 1}

#define QWEN3_VL_SIZES                                                                                       \
    .vocab = 151936, .max_context = 128000, .norm_eps = 1e-6f, .head_norms = true, QWEN_VISION(151655),      \
    .rope = {.theta = 500000, .n_row_pairs = 20, .n_column_pairs = 20}

#define QWEN3_5_SIZES                                                                                        \
    .vocab = 248320, .max_context = 32768, .norm_eps = 1e-6f, .n_heads = 16, .qk_dim = 256,                  \
    .head_norms = true, .gated_heads = true, .norms_add_one = true, QWEN_VISION(248056),                     \
    .rope = {.share = 0.25, .n_row_pairs = 11, .n_column_pairs = 10},                                        \
    .recurrence = {.n_key_heads = 16, .n_value_heads = 32, .key_dim = 128, .value_dim = 128, .conv_width = 4}

static const family families[] = {
    {"LlamaForCausalLM",
     {.family = FAMILY_LLAMA, .family_name = "llama", .vocab = 32000, .width = 4096, .ffn_width = 11008,
      .n_layers = 32, .max_context = 2048, .norm_eps = 1e-6f, .n_heads = 32, .eos_tokens = {2},
      .n_eos_tokens = 1}},
    {"Qwen2ForCausalLM",
     {.family = FAMILY_QWEN2, .family_name = "qwen2", .vocab = 151936, .width = 4096, .ffn_width = 22016,
      .n_layers = 32, .max_context = 32768, .norm_eps = 1e-6f, .n_heads = 32, .n_kv_heads = 32,
      .attention_bias = true}},
    {"Qwen3ForCausalLM",
     {.family = FAMILY_QWEN3, .family_name = "qwen3", .vocab = 151936, .width = 4096, .ffn_width = 22016,
      .n_layers = 32, .max_context = 32768, .norm_eps = 1e-6f, .n_heads = 32, .n_kv_heads = 32, .qk_dim = 128,
      .head_norms = true}},
    {"Qwen3MoeForCausalLM",
     {.family = FAMILY_QWEN3_MOE, .family_name = "qwen3_moe", .vocab = 151936, .width = 2048,
      .ffn_width = 6144, .n_layers = 24, .max_context = 32768, .norm_eps = 1e-6f, .n_heads = 32,
      .n_kv_heads = 4, .head_norms = true, .moe = {.n_experts = 128, .n_chosen = 8, .width = 768, .scale = 1}}},
    {"DeepseekV2ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V2, .family_name = "deepseek_v2", .vocab = 102400, .width = 4096,
      .ffn_width = 11008, .n_layers = 32, .max_context = 2048, .norm_eps = 1e-6f, .n_heads = 32, .qk_dim = 192,
      .v_dim = 128, .q_rank = 1536, .kv_rank = 512, .eos_tokens = {2}, .n_eos_tokens = 1,
      .moe = {.n_experts = 64, .n_shared = 2, .width = 1407, .scale = 1}}},
    {"DeepseekV3ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V3, .family_name = "deepseek_v3", DEEPSEEK_V3_SIZES, .max_context = 4096,
      .n_draft_layers = 1}},
    {"DeepseekV32ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V32, .family_name = "deepseek_v32", DEEPSEEK_V3_SIZES, .max_context = 163840,
      .indexer = {.n_heads = 64, .dim = 128, .n_chosen = 2048}}},
    {"DeepseekV4ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V4, .family_name = "deepseek_v4", .vocab = 129280, .width = 4096,
      .ffn_width = 2048, .n_layers = 43, .n_draft_layers = 1, .max_context = 1048576, .norm_eps = 1e-6f,
      .n_heads = 64, .n_kv_heads = 1, .qk_dim = 512, .q_rank = 1024, .activation_limit = 10, .eos_tokens = {1},
      .n_eos_tokens = 1, .rope = {.share = 0.125, .adjacent_pairs = true},
      .indexer = {.n_heads = 64, .dim = 128, .n_chosen = 512},
      .moe = {.n_experts = 256, .n_chosen = 6, .n_shared = 1, .width = 2048, .scores = SCORES_ROOT_SOFTPLUS,
              .normalize = true, .scale = 1.5f},
      .window = {.size = 128, .n_groups = 8, .group_rank = 1024, .n_stream_rounds = 20, .stream_eps = 1e-6f}}},
    {"Qwen3VLForConditionalGeneration",
     {.family = FAMILY_QWEN3_VL, .family_name = "qwen3_vl", QWEN3_VL_SIZES, .width = 4096, .ffn_width = 22016,
      .n_layers = 32, .n_heads = 32, .n_kv_heads = 32, .qk_dim = 128}},
    {"Qwen3VLMoeForConditionalGeneration",
     {.family = FAMILY_QWEN3_VL_MOE, .family_name = "qwen3_vl_moe", QWEN3_VL_SIZES, .width = 2048,
      .ffn_width = 5632, .n_layers = 24, .n_heads = 16, .n_kv_heads = 16,
      .moe = {.n_experts = 60, .n_chosen = 4, .width = 1408, .normalize = true, .scale = 1}}},
    {"Qwen3_5ForConditionalGeneration",
     {.family = FAMILY_QWEN3_5, .family_name = "qwen3_5", QWEN3_5_SIZES, .width = 4096, .ffn_width = 12288,
      .n_layers = 32, .n_kv_heads = 4}},
    {"Qwen3_5MoeForConditionalGeneration",
     {.family = FAMILY_QWEN3_5_MOE, .family_name = "qwen3_5_moe", QWEN3_5_SIZES, .width = 2048,
      .ffn_width = 512, .n_layers = 40, .n_kv_heads = 2,
      .moe = {.n_experts = 256, .n_chosen = 8, .width = 512, .normalize = true, .scale = 1,
              .gated_shared_width = 512}}},
    {"Glm4MoeLiteForCausalLM",
     {.family = FAMILY_GLM4_MOE_LITE, .family_name = "glm4_moe_lite", .vocab = 154880, .width = 2048,
      .ffn_width = 10240, .n_layers = 47, .max_context = 202752, .norm_eps = 1e-5f, .n_heads = 20,
      .qk_dim = 256, .v_dim = 256, .q_rank = 768, .kv_rank = 512, .eos_tokens = {1}, .n_eos_tokens = 1,
      .moe = {.n_experts = 64, .n_chosen = 4, .n_shared = 1, .width = 1536, .first_layer = 1, .scores = SCORES_SIGMOID,
              .normalize = true, .scale = 1.8f}}},
};
/* clang-format on */

/* The same model_type also covers classifiers and reward models, whose heads predict no tokens. */
static bool check_architecture(const json_t *json, const family *f, error *err)
{
    const char *name = json_string_value(json_array_get(json_field(json, "architectures"), 0));
    return !name || strcasecmp(name, f->architecture) == 0 ||
           FAIL(err, "the architecture %s is not supported (%s is)", name, f->architecture);
}

bool family_read(const json_t *json, model_config *config, error *err)
{
    const char *name = NULL;
    if (!json_field_text(json, "model_type", &name, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(name, families[i].defaults.family_name) == 0) {
            *config = families[i].defaults;
            return check_architecture(json, &families[i], err);
        }
    }
    buf known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        buf_format(&known, "%s%s", i ? ", " : "", families[i].defaults.family_name);
    error_set(err, "model_type \"%s\" is not supported (%s are)", name, known.data);
    buf_free(&known);
    return false;
}
