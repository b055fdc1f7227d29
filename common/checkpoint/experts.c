/* Which layers have experts, and how tokens are routed to them. */
#include "base/log.h"
#include "base/macros.h"
#include "checkpoint/config_parts.h"

/* The first two are what the backends take. */
enum { EXPERT_LIMIT = 512, CHOSEN_EXPERT_LIMIT = 16, SHARED_EXPERT_LIMIT = 16, EXPERT_WIDTH_LIMIT = 1 << 16 };

static bool read_groups(const json_t *json, moe_config *moe, error *err)
{
    if (!read_count(json, "n_group", moe->n_experts, &moe->n_groups, err))
        return false;
    if (moe->n_groups <= 1) {
        moe->n_groups = moe->n_kept_groups = 1;
        return true;
    }
    if (!json_field_int(json, "topk_group", 1, moe->n_groups, &moe->n_kept_groups, err))
        return false;
    int group_size = moe->n_experts / moe->n_groups;
    if (moe->n_experts % moe->n_groups)
        return FAIL(err, "n_routed_experts (%d) is not a multiple of n_group (%d)", moe->n_experts,
                    moe->n_groups);
    if (moe->scores == SCORES_SIGMOID && group_size < 2)
        return FAIL(err, "n_group leaves fewer than two experts in a group");
    return moe->n_chosen <= moe->n_kept_groups * group_size ||
           FAIL(err, "num_experts_per_tok is more than topk_group groups hold");
}

static bool read_sigmoid_router(const json_t *json, moe_config *moe, error *err)
{
    return expect_text(json, "scoring_func", "sigmoid", err) &&
           expect_text(json, "topk_method", "noaux_tc", err) &&
           json_field_flag(json, "norm_topk_prob", &moe->normalize, err) && read_groups(json, moe, err);
}

static bool read_softmax_router(const json_t *json, moe_config *moe, error *err)
{
    const char *method = "greedy";
    if (!expect_text(json, "scoring_func", "softmax", err) ||
        !json_field_text(json, "topk_method", &method, err))
        return false;
    if (json_is_true(json_field(json, "norm_topk_prob")))
        log_warn("norm_topk_prob has no effect on a deepseek_v2 model, as in transformers");
    if (strcmp(method, "group_limited_greedy") == 0)
        return read_groups(json, moe, err);
    moe->n_groups = moe->n_kept_groups = 1;
    return strcmp(method, "greedy") == 0 ||
           FAIL(err, "topk_method \"%s\" is not supported (greedy and group_limited_greedy are)", method);
}

static bool read_deepseek_layers(const json_t *json, int n_layers, moe_config *moe, error *err)
{
    int period = 1;
    if (!read_count(json, "first_k_dense_replace", INT32_MAX, &moe->first_layer, err) ||
        !json_field_int(json, "moe_layer_freq", 1, MAX_LAYERS, &period, err))
        return false;
    const json_t *types = json_field(json, "mlp_layer_types");
    for (int layer = 0; layer < n_layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        moe->in_layer[layer] =
            type ? !strcmp(type, "sparse") : layer >= moe->first_layer && layer % period == 0;
    }
    return true;
}

static bool read_qwen_layers(const json_t *json, int n_layers, moe_config *moe, error *err)
{
    int period = 1;
    if (!json_field_int(json, "decoder_sparse_step", 1, MAX_LAYERS, &period, err))
        return false;
    for (int layer = 0; layer < n_layers; layer++)
        moe->in_layer[layer] = (layer + 1) % period == 0;
    const json_t *dense = json_field(json, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++) {
        int layer;
        if (!json_to_int(json_array_get(dense, i), 0, MAX_LAYERS - 1, &layer))
            return FAIL(err, "mlp_only_layers must list layer numbers");
        moe->in_layer[layer] = false;
    }
    return true;
}

/* Every layer has experts. */
static bool read_hashed_layers(const json_t *json, int n_layers, moe_config *moe, error *err)
{
    int n_hashed = 3;
    if (!read_count(json, "num_hash_layers", MAX_LAYERS, &n_hashed, err))
        return false;
    const json_t *types = json_field(json, "mlp_layer_types");
    for (int layer = 0; layer < n_layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        moe->in_layer[layer] = true;
        moe->hashed[layer] = type ? !strcmp(type, "hash_moe") : layer < n_hashed;
    }
    return true;
}

static bool is_qwen(const model_config *config)
{
    return config->family == FAMILY_QWEN3_MOE || config->vision.n_layers;
}

static bool read_router(const json_t *json, model_config *config, error *err)
{
    moe_config *moe = &config->moe;
    if (is_qwen(config) || config->window.size)
        moe->n_groups = moe->n_kept_groups = 1;
    if (moe->gated_shared_width)
        return json_field_int(json, "shared_expert_intermediate_size", 1, EXPERT_WIDTH_LIMIT,
                              &moe->gated_shared_width, err);
    if (is_qwen(config)) /* With images, transformers always normalises. */
        return config->vision.n_layers || json_field_flag(json, "norm_topk_prob", &moe->normalize, err);
    if (!read_count(json, "n_shared_experts", SHARED_EXPERT_LIMIT, &moe->n_shared, err) ||
        !json_field_float(json, "routed_scaling_factor", 0, 1000, &moe->scale, err))
        return false;
    if (moe->scores == SCORES_ROOT_SOFTPLUS)
        return expect_text(json, "scoring_func", "sqrtsoftplus", err);
    return (moe->scores == SCORES_SIGMOID ? read_sigmoid_router : read_softmax_router)(json, moe, err);
}

bool experts_read(const json_t *json, model_config *config, error *err)
{
    static const char *const count_keys[] = {"num_experts", "num_local_experts", "n_routed_experts"};
    moe_config *moe = &config->moe;
    int n_layers = config->n_layers + (config->n_draft_layers > 0);
    if (!moe->n_experts)
        return true;
    for (size_t i = 0; i < COUNT_OF(count_keys); i++)
        if (!read_count(json, count_keys[i], EXPERT_LIMIT, &moe->n_experts, err))
            return false;
    if (!(is_qwen(config)       ? read_qwen_layers
          : config->window.size ? read_hashed_layers
                                : read_deepseek_layers)(json, n_layers, moe, err))
        return false;
    moe->hashed[config->n_layers] = false;
    if (!moe->n_experts || !memchr(moe->in_layer, true, n_layers)) {
        *moe = (moe_config){0};
        return true;
    }
    return json_field_int(json, "num_experts_per_tok", 1, MIN(moe->n_experts, CHOSEN_EXPERT_LIMIT),
                          &moe->n_chosen, err) &&
           json_field_int(json, "moe_intermediate_size", 1, EXPERT_WIDTH_LIMIT, &moe->width, err) &&
           read_router(json, config, err);
}
