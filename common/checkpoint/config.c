#include "checkpoint/config.h"

#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/dtype.h"
#include "base/file.h"
#include "base/macros.h"
#include "checkpoint/config_parts.h"
#include "checkpoint/rope.h"

/* Qwen2 has its biases whatever the file says. */
static bool read_biases(const json_t *json, model_config *config, error *err)
{
    if (config->family == FAMILY_QWEN2)
        return true;
    bool has_mlp_bias = config->family == FAMILY_LLAMA || config->family == FAMILY_DEEPSEEK_V2;
    if (!json_field_flag(json, "attention_bias", &config->attention_bias, err))
        return false;
    config->output_bias = config->attention_bias;
    return !has_mlp_bias || json_field_flag(json, "mlp_bias", &config->mlp_bias, err);
}

static bool read_common(const json_t *json, model_config *config, error *err)
{
    return json_field_int(json, "vocab_size", 2, VOCAB_LIMIT, &config->vocab, err) &&
           read_size(json, "hidden_size", WIDTH_LIMIT, &config->width, err) &&
           json_field_int(json, "intermediate_size", 1, FFN_WIDTH_LIMIT, &config->ffn_width, err) &&
           json_field_int(json, "num_hidden_layers", 1, MAX_LAYERS, &config->n_layers, err) &&
           json_field_int(json, "num_attention_heads", 1, HEAD_LIMIT, &config->n_heads, err) &&
           json_field_int(json, "max_position_embeddings", 2, MAX_CONTEXT_TOKENS, &config->max_context,
                          err) &&
           json_field_float(json, "rms_norm_eps", 1e-30, 1, &config->norm_eps, err) &&
           json_field_flag(json, "tie_word_embeddings", &config->tied_embeddings, err) &&
           read_biases(json, config, err);
}

static bool check_block_size(const json_t *size, error *err)
{
    int side;
    return (json_array_size(size) == 2 &&
            json_to_int(json_array_get(size, 0), E4M3_BLOCK, E4M3_BLOCK, &side) &&
            json_to_int(json_array_get(size, 1), E4M3_BLOCK, E4M3_BLOCK, &side)) ||
           FAIL(err, "only a weight_block_size of [%d, %d] is supported", E4M3_BLOCK, E4M3_BLOCK);
}

/* Which modules were left unquantised is read from the tensors themselves. */
static bool read_quantization(const json_t *json, model_config *config, error *err)
{
    const json_t *settings = json_field(json, "quantization_config");
    const char *method = NULL;
    config->fp8_weights = settings != NULL;
    if (!settings ||
        (json_field_text(settings, "quant_method", &method, err) &&
         expect_text(settings, "quant_method", "fp8", err) && expect_text(settings, "fmt", "e4m3", err) &&
         expect_text(settings, "activation_scheme", "dynamic", err) &&
         check_block_size(json_field(settings, "weight_block_size"), err)))
        return true;
    error_prefix(err, "quantization_config");
    return false;
}

static bool check_layer_types(const json_t *json, const model_config *config, error *err)
{
    if (config->window.size || config->recurrence.n_key_heads)
        return true;
    const char *wanted = config->indexer.n_heads ? "deepseek_sparse_attention" : "full_attention";
    const json_t *types = json_field(json, "layer_types");
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        if (!type || strcmp(type, wanted) != 0)
            return FAIL(err, "layer_types: %s is not supported (%s is)", type ? type : "a non-string",
                        wanted);
    }
    bool slides_everywhere = config->family == FAMILY_QWEN3_MOE, sliding = false;
    if (!slides_everywhere && (types || (config->family != FAMILY_QWEN2 && config->family != FAMILY_QWEN3)))
        return true;
    int n_full_layers = 28;
    if (!json_field_flag(json, "use_sliding_window", &sliding, err) ||
        !json_field_int(json, "max_window_layers", 0, INT32_MAX, &n_full_layers, err))
        return false;
    return !sliding || is_null(json, "sliding_window") ||
           (!slides_everywhere && n_full_layers >= config->n_layers) ||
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

bool indexer_read(const json_t *json, model_config *config, error *err)
{
    indexer_config *indexer = &config->indexer;
    return json_field_int(json, "index_n_heads", 1, HEAD_LIMIT, &indexer->n_heads, err) &&
           read_size(json, "index_head_dim", INDEX_DIM_LIMIT, &indexer->dim, err) &&
           json_field_int(json, "index_topk", 1, INDEX_CHOSEN_LIMIT, &indexer->n_chosen, err) &&
           (config->q_rank || FAIL(err, "the indexer needs a q_lora_rank"));
}

static bool read_latent_attention(const json_t *json, model_config *config, error *err)
{
    int rope_dim = 64, nope_dim = config->qk_dim - rope_dim;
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
    if (config->family == FAMILY_DEEPSEEK_V2)
        return true;
    return (config->indexer.n_heads
                ? indexer_read(json, config, err)
                : json_field_flag(json, "rope_interleave", &config->rope.adjacent_pairs, err)) &&
           read_count(json, "num_mtp_layers", DRAFT_LAYER_LIMIT, &config->n_draft_layers, err) &&
           read_count(json, "num_nextn_predict_layers", DRAFT_LAYER_LIMIT, &config->n_draft_layers, err);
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

static bool read_attention(const json_t *json, model_config *config, error *err)
{
    if (config->window.size)
        return window_read(json, config, err);
    if (config->kv_rank)
        return read_latent_attention(json, config, err);
    return read_grouped_attention(json, config, err) &&
           (!config->recurrence.n_key_heads || recurrence_read(json, config, err));
}

static bool read_text_model(const json_t *json, model_config *config, error *err)
{
    if (!expect_text(json, "hidden_act", "silu", err) || !read_common(json, config, err) ||
        !check_layer_types(json, config, err) || !read_attention(json, config, err) ||
        !experts_read(json, config, err) || !rope_read(json, config, err))
        return false;
    if (config->indexer.n_heads && config->indexer.dim < 2 * config->rope.n_pairs)
        return FAIL(err, "index_head_dim is less than qk_rope_head_dim");
    if (json_object_get(json, "eos_token_id") || config->eos_tokens[0] >= config->vocab)
        config->n_eos_tokens = 0;
    return read_eos_tokens(json, config, err);
}

static bool read_model(const json_t *json, model_config *config, error *err)
{
    if (!family_read(json, config, err) || !read_quantization(json, config, err))
        return false;
    config->sampling = (sampling_defaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    if (!config->vision.n_layers)
        return read_text_model(json, config, err);
    if (!read_text_model(json_field(json, "text_config"), config, err)) {
        error_prefix(err, "text_config");
        return false;
    }
    return json_field_flag(json, "tie_word_embeddings", &config->tied_embeddings, err) &&
           read_eos_tokens(json, config, err) && vision_read(json, config, err);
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

static bool read_if_present(const char *model_dir, const char *name,
                            bool (*read)(const json_t *, model_config *, error *), model_config *config,
                            error *err)
{
    char *path = xformat("%s/%s", model_dir, name);
    bool ok = !file_exists(path) || read_file(path, read, config, err);
    free(path);
    return ok;
}

bool model_config_load(const char *model_dir, model_config *config, error *err)
{
    char *path = xformat("%s/config.json", model_dir);
    bool ok = read_file(path, read_model, config, err) &&
              read_if_present(model_dir, "generation_config.json", read_generation, config, err) &&
              (!config->vision.n_layers ||
               (read_if_present(model_dir, "preprocessor_config.json", preprocessor_read, config, err) &&
                read_if_present(model_dir, "processor_config.json", preprocessor_read, config, err)));
    free(path);
    return ok;
}

void model_config_describe(const model_config *config, char *out, size_t size)
{
    snprintf(out, size, "%s, %d layers, width %d, vocabulary %d%s", config->family_name, config->n_layers,
             config->width, config->vocab, config->fp8_weights ? ", FP8" : "");
}
