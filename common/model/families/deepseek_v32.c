/* DeepSeek V3.2: V3, with an indexer that chooses the positions to which a token attends (DSA). */
#include "model/families/family.h"

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) &&
           layer_types_expect(json, "deepseek_sparse_attention", err) &&
           latent_attention_read(json, config, err) && draft_layers_read(json, config, err) &&
           experts_read(json, expert_layers_read_after_dense, sigmoid_router_read, config, err) &&
           rope_read(json, config, err) && indexer_read(json, config, err);
}

/* clang-format off */
const model_family DEEPSEEK_V32_FAMILY = {
    .model_type = "deepseek_v32",
    .architecture = "DeepseekV32ForCausalLM",
    .names = {.root = "model.", USUAL_NAMES, .draft = {DRAFT_AS_LAST_LAYER}},
    .blocks = {.attention = ATTENTION_LATENT, .feed_forward = FEED_FORWARD_EXPERTS},
    .defaults = {
        .vocab = 129280, .width = 7168, .ffn_width = 18432, .n_layers = 61, .max_context = 163840, .norm_eps = 1e-6f,
        .n_heads = 128, .qk_dim = 192, .v_dim = 128, .q_rank = 1536, .kv_rank = 512,
        .indexer = {.n_heads = 64, .dim = 128, .n_chosen = 2048},
        .moe = {.n_experts = 256, .n_chosen = 8, .n_shared = 1, .width = 2048, .n_groups = 8, .n_kept_groups = 4,
                .first_layer = 3, .scores = SCORES_SIGMOID, .normalize = true, .scale = 2.5f},
        .eos_tokens = {1}, .n_eos_tokens = 1, .chat_script = "encoding/encoding_dsv32.py",
    },
    .read = read_settings,
};
/* clang-format on */
