/* Attention over a window and compressed rows, and how much each layer compresses. */
#include "base/macros.h"
#include "checkpoint/settings.h"

enum { WINDOW_LIMIT = 1024, ROW_STEP = 64 };

static bool ratio_of_type(const char *type, int *ratio, error *err)
{
    *ratio = !strcmp(type, "compressed_sparse_attention")    ? INDEXED_RATIO
             : !strcmp(type, "heavily_compressed_attention") ? DENSE_RATIO
                                                             : 0;
    return *ratio || !strcmp(type, "sliding_attention") ||
           FAIL(err, "layer_types: %s is not supported", type);
}

static bool read_ratios(const json_t *json, model_config *config, error *err)
{
    const json_t *types = json_field(json, "layer_types"), *ratios = json_field(json, "compress_ratios");
    const json_t *rates = json_field(json, "compress_rates");
    int indexed = INDEXED_RATIO, dense = DENSE_RATIO;
    if (!json_field_int(rates, "compressed_sparse_attention", indexed, indexed, &indexed, err) ||
        !json_field_int(rates, "heavily_compressed_attention", dense, dense, &dense, err))
        return false;
    for (int layer = 0; layer < config->n_layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        int ratio = layer > 2 && layer % 2 ? INDEXED_RATIO : DENSE_RATIO;
        if (types && !ratio_of_type(type ? type : "a missing entry", &ratio, err))
            return false;
        if (!types && ratios &&
            (!json_to_int(json_array_get(ratios, layer), 0, DENSE_RATIO, &ratio) ||
             (ratio && ratio != INDEXED_RATIO && ratio != DENSE_RATIO)))
            return FAIL(err, "compress_ratios needs 0, %d or %d for each layer", INDEXED_RATIO, DENSE_RATIO);
        config->layers[layer].ratio = ratio;
    }
    return true;
}

static bool read_heads(const json_t *json, model_config *config, error *err)
{
    window_config *window = &config->window;
    if (!json_field_int(json, "num_key_value_heads", 1, 1, &config->n_kv_heads, err) ||
        !json_field_int(json, "head_dim", ROW_STEP, KV_RANK_LIMIT, &config->qk_dim, err) ||
        !read_size(json, "q_lora_rank", WIDTH_LIMIT, &config->q_rank, err) ||
        !json_field_int(json, "o_groups", 1, config->n_heads, &window->n_groups, err) ||
        !read_size(json, "o_lora_rank", WIDTH_LIMIT, &window->group_rank, err))
        return false;
    if (config->qk_dim % ROW_STEP)
        return FAIL(err, "head_dim is %d, which is not a multiple of %d", config->qk_dim, ROW_STEP);
    if (config->n_heads % window->n_groups)
        return FAIL(err, "num_attention_heads (%d) is not a multiple of o_groups (%d)", config->n_heads,
                    window->n_groups);
    int n_rotated = config->qk_dim / 8;
    config->v_dim = config->qk_dim;
    if (!read_size(json, "qk_rope_head_dim", LATENT_ROPE_LIMIT, &n_rotated, err))
        return false;
    config->rope.share =
        (n_rotated + 0.5) / config->qk_dim; /* clear of rounding, since it is cut to a count */
    return true;
}

bool window_read(const json_t *json, model_config *config, error *err)
{
    return read_heads(json, config, err) && read_ratios(json, config, err) &&
           json_field_int(json, "sliding_window", 1, WINDOW_LIMIT, &config->window.size, err) &&
           (!config->attention_bias || FAIL(err, "attention_bias is not supported"));
}
