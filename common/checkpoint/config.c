#include "checkpoint/config.h"

#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/json_field.h"
#include "base/log.h"
#include "base/macros.h"
#include "checkpoint/rope.h"

/* The first six are what the backends take; tests/unit/checkpoint holds them to backend/ops.h. */
enum {
    SIZE_STEP = 8,
    HEAD_DIM_LIMIT = 256,
    KV_RANK_LIMIT = 512,
    LATENT_ROPE_LIMIT = 64,
    EXPERT_LIMIT = 512,
    CHOSEN_EXPERT_LIMIT = 16,
    SHARED_EXPERT_LIMIT = 16,
    EXPERT_WIDTH_LIMIT = 1 << 16,
    VOCAB_LIMIT = 1 << 21,
    WIDTH_LIMIT = 1 << 16,
    FFN_WIDTH_LIMIT = 1 << 18,
    LAYER_LIMIT = 512,
    DRAFT_LAYER_LIMIT = 16,
    HEAD_LIMIT = 512,
};

typedef struct {
    const char *architecture;
    model_config defaults; /* those of transformers' config class */
} family;

/* clang-format off */
static const family families[] = {
    {"LlamaForCausalLM",
     {.family = FAMILY_LLAMA, .family_name = "llama", .vocab = 32000, .width = 4096, .ffn_width = 11008,
      .n_layers = 32, .max_context = 2048, .n_heads = 32, .eos_tokens = {2}, .n_eos_tokens = 1}},
    {"Qwen3ForCausalLM",
     {.family = FAMILY_QWEN3, .family_name = "qwen3", .vocab = 151936, .width = 4096, .ffn_width = 22016,
      .n_layers = 32, .max_context = 32768, .n_heads = 32, .n_kv_heads = 32, .qk_dim = 128}},
    {"DeepseekV2ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V2, .family_name = "deepseek_v2", .vocab = 102400, .width = 4096,
      .ffn_width = 11008, .n_layers = 32, .max_context = 2048, .n_heads = 32, .v_dim = 128, .q_rank = 1536,
      .kv_rank = 512, .eos_tokens = {2}, .n_eos_tokens = 1,
      .moe = {.n_experts = 64, .n_shared = 2, .width = 1407, .scale = 1}}},
    {"DeepseekV3ForCausalLM",
     {.family = FAMILY_DEEPSEEK_V3, .family_name = "deepseek_v3", .vocab = 129280, .width = 7168,
      .ffn_width = 18432, .n_layers = 61, .max_context = 4096, .n_heads = 128, .v_dim = 128, .q_rank = 1536,
      .kv_rank = 512, .n_draft_layers = 1, .eos_tokens = {1}, .n_eos_tokens = 1,
      .moe = {.n_experts = 256, .n_chosen = 8, .n_shared = 1, .width = 2048, .n_groups = 8,
              .n_kept_groups = 4, .first_layer = 3, .sigmoid = true, .normalize = true, .scale = 2.5f}}},
};
/* clang-format on */

static bool is_null(const json_t *json, const char *key)
{
    return json_is_null(json_object_get(json, key));
}

/* A count of things that the model may lack: null means none, while absence means the default. */
static bool read_count(const json_t *json, const char *key, int max, int *value, error *err)
{
    if (is_null(json, key))
        *value = 0;
    return json_field_int(json, key, 0, max, value, err);
}

static bool check_step(const char *key, int size, error *err)
{
    return size % SIZE_STEP == 0 ||
           FAIL(err, "%s is %d, which is not a multiple of %d", key, size, SIZE_STEP);
}

static bool read_size(const json_t *json, const char *key, int max, int *value, error *err)
{
    return json_field_int(json, key, SIZE_STEP, max, value, err) && check_step(key, *value, err);
}

static bool expect_text(const json_t *json, const char *key, const char *wanted, error *err)
{
    const char *text = wanted;
    return json_field_text(json, key, &text, err) &&
           (strcmp(text, wanted) == 0 || FAIL(err, "%s \"%s\" is not supported (%s is)", key, text, wanted));
}

/* The same model_type also covers classifiers and reward models, whose heads predict no tokens. */
static bool check_architecture(const json_t *json, const family *f, error *err)
{
    const char *name = json_string_value(json_array_get(json_field(json, "architectures"), 0));
    return !name || strcasecmp(name, f->architecture) == 0 ||
           FAIL(err, "the architecture %s is not supported (%s is)", name, f->architecture);
}

static bool read_family(const json_t *json, model_config *config, error *err)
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
    return FAIL(
        err,
        "model_type \"%s\" is not a supported architecture (llama, qwen3, deepseek_v2 and deepseek_v3 are)",
        name);
}

static bool read_common(const json_t *json, model_config *config, error *err)
{
    config->norm_eps = 1e-6f;
    bool has_mlp_bias = config->family == FAMILY_LLAMA || config->family == FAMILY_DEEPSEEK_V2;
    return json_field_int(json, "vocab_size", 2, VOCAB_LIMIT, &config->vocab, err) &&
           read_size(json, "hidden_size", WIDTH_LIMIT, &config->width, err) &&
           json_field_int(json, "intermediate_size", 1, FFN_WIDTH_LIMIT, &config->ffn_width, err) &&
           json_field_int(json, "num_hidden_layers", 1, LAYER_LIMIT, &config->n_layers, err) &&
           json_field_int(json, "num_attention_heads", 1, HEAD_LIMIT, &config->n_heads, err) &&
           json_field_int(json, "max_position_embeddings", 2, MAX_CONTEXT_TOKENS, &config->max_context,
                          err) &&
           json_field_float(json, "rms_norm_eps", 1e-30, 1, &config->norm_eps, err) &&
           json_field_flag(json, "tie_word_embeddings", &config->tied_embeddings, err) &&
           json_field_flag(json, "attention_bias", &config->attention_bias, err) &&
           (!has_mlp_bias || json_field_flag(json, "mlp_bias", &config->mlp_bias, err));
}

static bool check_unquantized(const json_t *json, error *err)
{
    const json_t *settings = json_field(json, "quantization_config");
    const char *method = json_string_value(json_field(settings, "quant_method"));
    return !settings ||
           FAIL(err, "quantization_config (%s) is not supported: use a BF16, F16 or F32 checkpoint",
                method ? method : "of an unnamed method");
}

static bool check_full_attention(const json_t *json, const model_config *config, error *err)
{
    const json_t *types = json_field(json, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        if (!type || strcmp(type, "full_attention") != 0)
            return FAIL(err, "layer_types: %s is not supported (full_attention is)",
                        type ? type : "a non-string");
    }
    if (types || config->family != FAMILY_QWEN3)
        return true;
    bool sliding = false;
    int n_full_layers = 28;
    if (!json_field_flag(json, "use_sliding_window", &sliding, err) ||
        !json_field_int(json, "max_window_layers", 0, INT32_MAX, &n_full_layers, err))
        return false;
    return !sliding || is_null(json, "sliding_window") || n_full_layers >= config->n_layers ||
           FAIL(err, "use_sliding_window is not supported");
}

static bool read_grouped_attention(const json_t *json, model_config *config, error *err)
{
    if (!config->n_kv_heads || is_null(json, "num_key_value_heads"))
        config->n_kv_heads = config->n_heads;
    if (!config->qk_dim)
        config->qk_dim = config->width / config->n_heads;
    if (!json_field(json, "head_dim") && (config->qk_dim < SIZE_STEP || config->qk_dim > HEAD_DIM_LIMIT))
        return FAIL(err,
                    "hidden_size / num_attention_heads gives a head_dim of %d, which must be from %d to %d",
                    config->qk_dim, SIZE_STEP, HEAD_DIM_LIMIT);
    if (!json_field_int(json, "num_key_value_heads", 1, HEAD_LIMIT, &config->n_kv_heads, err) ||
        !read_size(json, "head_dim", HEAD_DIM_LIMIT, &config->qk_dim, err))
        return false;
    config->v_dim = config->qk_dim;
    config->rope.n_pairs = config->qk_dim / 2;
    return config->n_heads % config->n_kv_heads == 0 ||
           FAIL(err, "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                config->n_heads, config->n_kv_heads);
}

static bool read_latent_attention(const json_t *json, model_config *config, error *err)
{
    int nope_dim = 128, rope_dim = 64;
    if (!read_size(json, "qk_nope_head_dim", HEAD_DIM_LIMIT, &nope_dim, err) ||
        !read_size(json, "qk_rope_head_dim", LATENT_ROPE_LIMIT, &rope_dim, err) ||
        !read_size(json, "v_head_dim", HEAD_DIM_LIMIT, &config->v_dim, err) ||
        !read_size(json, "kv_lora_rank", KV_RANK_LIMIT, &config->kv_rank, err) ||
        !read_count(json, "q_lora_rank", WIDTH_LIMIT, &config->q_rank, err) ||
        !check_step("q_lora_rank", config->q_rank, err))
        return false;
    config->n_kv_heads = config->n_heads;
    config->qk_dim = nope_dim + rope_dim;
    config->rope.n_pairs = rope_dim / 2;
    config->rope.adjacent_pairs = true;
    if (config->qk_dim > HEAD_DIM_LIMIT)
        return FAIL(err, "qk_nope_head_dim + qk_rope_head_dim must be at most %d", HEAD_DIM_LIMIT);
    return config->family != FAMILY_DEEPSEEK_V3 ||
           (json_field_flag(json, "rope_interleave", &config->rope.adjacent_pairs, err) &&
            read_count(json, "num_mtp_layers", DRAFT_LAYER_LIMIT, &config->n_draft_layers, err) &&
            read_count(json, "num_nextn_predict_layers", DRAFT_LAYER_LIMIT, &config->n_draft_layers, err));
}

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
    if (moe->sigmoid && group_size < 2)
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

static bool read_experts(const json_t *json, model_config *config, error *err)
{
    moe_config *moe = &config->moe;
    moe->layer_period = 1;
    if (!read_count(json, moe->sigmoid ? "num_local_experts" : "num_experts", EXPERT_LIMIT, &moe->n_experts,
                    err) ||
        !read_count(json, "n_routed_experts", EXPERT_LIMIT, &moe->n_experts, err) ||
        !read_count(json, "first_k_dense_replace", INT32_MAX, &moe->first_layer, err))
        return false;
    if (!moe->n_experts || moe->first_layer >= config->n_layers + config->n_draft_layers) {
        moe->n_experts = 0;
        return true;
    }
    return json_field_int(json, "num_experts_per_tok", 1, MIN(moe->n_experts, CHOSEN_EXPERT_LIMIT),
                          &moe->n_chosen, err) &&
           read_count(json, "n_shared_experts", SHARED_EXPERT_LIMIT, &moe->n_shared, err) &&
           json_field_int(json, "moe_intermediate_size", 1, EXPERT_WIDTH_LIMIT, &moe->width, err) &&
           json_field_int(json, "moe_layer_freq", 1, LAYER_LIMIT, &moe->layer_period, err) &&
           json_field_float(json, "routed_scaling_factor", 0, 1000, &moe->scale, err) &&
           (moe->sigmoid ? read_sigmoid_router(json, moe, err) : read_softmax_router(json, moe, err));
}

/* An id outside the vocabulary can never be drawn, so it is left out. */
static bool add_eos_token(const json_t *json, model_config *config, error *err)
{
    int token;
    if (!json_to_int(json, INT32_MIN, INT32_MAX, &token))
        return FAIL(err, "eos_token_id must be a token id or a list of them");
    if (token < 0 || token >= config->vocab)
        return true;
    for (int i = 0; i < config->n_eos_tokens; i++)
        if (config->eos_tokens[i] == token)
            return true;
    if (config->n_eos_tokens == MAX_EOS_TOKENS)
        return FAIL(err, "eos_token_id has more than %d ids", MAX_EOS_TOKENS);
    config->eos_tokens[config->n_eos_tokens++] = token;
    return true;
}

static bool read_eos_tokens(const json_t *json, model_config *config, error *err)
{
    const json_t *ids = json_field(json, "eos_token_id");
    if (!json_is_array(ids))
        return !ids || add_eos_token(ids, config, err);
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (!add_eos_token(json_array_get(ids, i), config, err))
            return false;
    return true;
}

static bool read_model(const json_t *json, model_config *config, error *err)
{
    if (!read_family(json, config, err) || !check_unquantized(json, err) ||
        !expect_text(json, "hidden_act", "silu", err) || !read_common(json, config, err) ||
        !check_full_attention(json, config, err))
        return false;
    if (config->kv_rank ? !read_latent_attention(json, config, err) || !read_experts(json, config, err)
                        : !read_grouped_attention(json, config, err))
        return false;
    if (!config->moe.n_experts)
        config->moe = (moe_config){.n_groups = 1, .n_kept_groups = 1, .layer_period = 1};
    if (json_object_get(json, "eos_token_id") || config->eos_tokens[0] >= config->vocab)
        config->n_eos_tokens = 0;
    config->sampling = (sampling_defaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    return rope_read(json, config, err) && read_eos_tokens(json, config, err);
}

/* As in vLLM, these five apply whatever do_sample says. */
static bool read_generation(const json_t *json, model_config *config, error *err)
{
    sampling_defaults *sampling = &config->sampling;
    bool ok = json_field_float(json, "temperature", 0, 100, &sampling->temperature, err) &&
              json_field_float(json, "top_p", 1e-9, 1, &sampling->top_p, err) &&
              json_field_float(json, "min_p", 0, 1, &sampling->min_p, err) &&
              json_field_float(json, "repetition_penalty", 1e-3, 100, &sampling->repetition_penalty, err) &&
              json_field_int(json, "top_k", -1, INT32_MAX, &sampling->top_k, err);
    sampling->top_k = MAX(sampling->top_k, 0);
    return ok && read_eos_tokens(json, config, err);
}

static bool read_file(const char *path, bool (*read)(const json_t *, model_config *, error *),
                      model_config *config, error *err)
{
    json_t *json = file_read_json(path, err);
    if (!json)
        return false;
    bool ok = read(json, config, err);
    if (!ok)
        error_prefix(err, "%s", path);
    json_decref(json);
    return ok;
}

bool model_config_load(const char *model_dir, model_config *config, error *err)
{
    char *model_path = xformat("%s/config.json", model_dir);
    char *generation_path = xformat("%s/generation_config.json", model_dir);
    bool ok = read_file(model_path, read_model, config, err) &&
              (!file_exists(generation_path) || read_file(generation_path, read_generation, config, err));
    free(model_path);
    free(generation_path);
    return ok;
}

bool model_config_is_moe_layer(const model_config *config, int layer)
{
    const moe_config *moe = &config->moe;
    return moe->n_experts && layer >= moe->first_layer && layer % moe->layer_period == 0;
}

void model_config_describe(const model_config *config, char *out, size_t size)
{
    snprintf(out, size, "%s, %d layers, width %d, vocabulary %d", config->family_name, config->n_layers,
             config->width, config->vocab);
}
