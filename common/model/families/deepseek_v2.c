/* DeepSeek V2: latent attention (MLA), and experts chosen by softmax beside shared ones. */
#include "base/log.h"
#include "model/families/family.h"

static bool read_router(const json_t *json, model_config *config, error *err)
{
    const char *method = "greedy";
    if (!shared_experts_read(json, config, err) || !expect_text(json, "scoring_func", "softmax", err) ||
        !json_field_text(json, "topk_method", &method, err))
        return false;
    if (json_is_true(json_field(json, "norm_topk_prob")))
        log_warn("norm_topk_prob has no effect on a deepseek_v2 model, as in transformers");
    if (strcmp(method, "group_limited_greedy") == 0)
        return expert_groups_read(json, config, err);
    config->moe.n_groups = config->moe.n_kept_groups = 1;
    return strcmp(method, "greedy") == 0 ||
           FAIL(err, "topk_method \"%s\" is not supported (greedy and group_limited_greedy are)", method);
}

static bool read_settings(const json_t *json, model_config *config, error *err)
{
    return attention_bias_read(json, config, err) &&
           json_field_flag(json, "mlp_bias", &config->mlp_bias, err) &&
           layer_types_expect(json, "full_attention", err) && latent_attention_read(json, config, err) &&
           experts_read(json, expert_layers_read_after_dense, read_router, config, err) &&
           rope_read(json, config, err);
}

/* clang-format off */
const model_family DEEPSEEK_V2_FAMILY = {
    .model_type = "deepseek_v2",
    .architecture = "DeepseekV2ForCausalLM",
    .names = {.root = "model.", USUAL_NAMES},
    .blocks = {.attention = ATTENTION_LATENT, .feed_forward = FEED_FORWARD_EXPERTS},
    .defaults = {
        .vocab = 102400, .width = 4096, .ffn_width = 11008, .n_layers = 32, .max_context = 2048, .norm_eps = 1e-6f,
        .n_heads = 32, .qk_dim = 192, .v_dim = 128, .q_rank = 1536, .kv_rank = 512,
        .moe = {.n_experts = 64, .n_shared = 2, .width = 1407, .scale = 1},
        .eos_tokens = {2}, .n_eos_tokens = 1,
    },
    .read = read_settings,
};
/* clang-format on */
