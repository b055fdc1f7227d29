/* The image encoder's sizes, and how images are prepared for it. */
#include <math.h>

#include "base/macros.h"
#include "checkpoint/settings.h"

enum { PATCH_LIMIT = 32, FRAME_LIMIT = 4, MERGE_LIMIT = 4, POSITION_LIMIT = 1 << 16, PIXEL_LIMIT = 1 << 26 };
enum { VISION_HEAD_DIM_LIMIT = 128, BICUBIC = 3 };

static bool read_deepstack(const json_t *json, model_config *config, error *err)
{
    static const int usual[] = {8, 16, 24};
    vision_config *v = &config->vision;
    const json_t *blocks = json_field(json, "deepstack_visual_indexes");
    size_t count = blocks ? json_array_size(blocks) : COUNT_OF(usual);
    if (count > (size_t)MIN(MAX_DEEPSTACK, config->n_layers))
        return FAIL(err, "deepstack_visual_indexes has more than %d entries",
                    MIN(MAX_DEEPSTACK, config->n_layers));
    for (v->n_deepstack = 0; v->n_deepstack < (int)count; v->n_deepstack++) {
        int i = v->n_deepstack, block = blocks ? -1 : usual[i];
        json_to_int(json_array_get(blocks, i), 0, MAX_LAYERS, &block);
        if (block <= (i ? v->deepstack[i - 1] : -1) || block >= v->n_layers)
            return FAIL(err, "deepstack_visual_indexes must list blocks in ascending order");
        v->deepstack[i] = block;
    }
    return true;
}

static bool read_tower(const json_t *json, model_config *config, error *err)
{
    vision_config *v = &config->vision;
    int n_positions = 2304, n_channels = 3, out_width = 3584;
    if (!expect_text(json, "hidden_act", "gelu_pytorch_tanh", err) ||
        !json_field_int(json, "depth", 1, MAX_LAYERS, &v->n_layers, err) ||
        !read_size(json, "hidden_size", WIDTH_LIMIT / (MERGE_LIMIT * MERGE_LIMIT), &v->width, err) ||
        !json_field_int(json, "intermediate_size", 1, WIDTH_LIMIT, &v->ffn_width, err) ||
        !json_field_int(json, "num_heads", 1, HEAD_LIMIT, &v->n_heads, err) ||
        !json_field_int(json, "in_channels", 3, 3, &n_channels, err) ||
        !json_field_int(json, "patch_size", 1, PATCH_LIMIT, &v->patch, err) ||
        !json_field_int(json, "temporal_patch_size", 1, FRAME_LIMIT, &v->n_frames, err) ||
        !json_field_int(json, "spatial_merge_size", 1, MERGE_LIMIT, &v->merge, err) ||
        !json_field_int(json, "num_position_embeddings", 1, POSITION_LIMIT, &n_positions, err) ||
        !json_field_int(json, "out_hidden_size", config->width, config->width, &out_width, err) ||
        !json_field_double(json_field(json, "rope_parameters"), "rope_theta", 2, 1e15, &v->rope_theta, err))
        return false;
    v->position_side = (int)sqrt(n_positions);
    if (v->position_side * v->position_side != n_positions)
        return FAIL(err, "num_position_embeddings (%d) is not a square", n_positions);
    if (v->width % (v->n_heads * SIZE_STEP) || v->width / v->n_heads > VISION_HEAD_DIM_LIMIT)
        return FAIL(err, "hidden_size / num_heads must be a multiple of %d up to %d", SIZE_STEP,
                    VISION_HEAD_DIM_LIMIT);
    return true;
}

/* The bounds on pixels and the levels are those of Qwen3-VL's own files, for a checkpoint without them. */
static bool read_vision(const json_t *json, bool has_deepstack, model_config *config, error *err)
{
    vision_config *v = &config->vision;
    *v = (vision_config){.n_layers = v->n_layers,
                         .width = 1152,
                         .ffn_width = 4304,
                         .n_heads = 16,
                         .patch = 16,
                         .n_frames = 2,
                         .merge = 2,
                         .rope_theta = 10000,
                         .image_token = v->image_token,
                         .video_token = v->video_token,
                         .min_pixels = 1 << 16,
                         .max_pixels = 1 << 24,
                         .mean = {0.5f, 0.5f, 0.5f},
                         .deviation = {0.5f, 0.5f, 0.5f}};
    if (!json_field_int(json, "image_token_id", 0, config->vocab - 1, &v->image_token, err) ||
        !json_field_int(json, "video_token_id", 0, VOCAB_LIMIT, &v->video_token, err))
        return false;
    const json_t *tower = json_field(json, "vision_config");
    if (read_tower(tower, config, err) && (!has_deepstack || read_deepstack(tower, config, err)))
        return true;
    error_prefix(err, "vision_config");
    return false;
}

bool vision_read(const json_t *json, model_config *config, error *err)
{
    return read_vision(json, false, config, err);
}

bool vision_read_with_deepstack(const json_t *json, model_config *config, error *err)
{
    return read_vision(json, true, config, err);
}

static bool read_levels(const json_t *json, const char *key, double min, float levels[3], error *err)
{
    const json_t *list = json_field(json, key);
    for (size_t i = 0; list && i < 3; i++) {
        const json_t *item = json_is_array(list) ? json_array_get(list, i) : list;
        if (!json_is_number(item) || json_number_value(item) < min || json_number_value(item) > 1000)
            return FAIL(err, "%s must be three numbers from %g to 1000", key, min);
        levels[i] = (float)json_number_value(item);
    }
    return true;
}

static bool check_steps(const json_t *json, error *err)
{
    static const char *const steps[] = {"do_resize", "do_rescale", "do_normalize"};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        if (json_is_false(json_field(json, steps[i])))
            return FAIL(err, "%s must be true", steps[i]);
    int filter = BICUBIC;
    double factor = 1.0 / 255;
    return json_field_int(json, "resample", BICUBIC, BICUBIC, &filter, err) &&
           json_field_double(json, "rescale_factor", factor - 1e-7, factor + 1e-7, &factor, err);
}

bool preprocessor_read(const json_t *json, model_config *config, error *err)
{
    vision_config *v = &config->vision;
    json = json_field(json, "image_processor") ? json_field(json, "image_processor") : json;
    const json_t *size = json_field(json, "size");
    return json_field_int(size, "shortest_edge", 1, PIXEL_LIMIT, &v->min_pixels, err) &&
           json_field_int(size, "longest_edge", 1, PIXEL_LIMIT, &v->max_pixels, err) &&
           json_field_int(json, "min_pixels", 1, PIXEL_LIMIT, &v->min_pixels, err) &&
           json_field_int(json, "max_pixels", v->min_pixels, PIXEL_LIMIT, &v->max_pixels, err) &&
           json_field_int(json, "patch_size", v->patch, v->patch, &v->patch, err) &&
           json_field_int(json, "merge_size", v->merge, v->merge, &v->merge, err) &&
           read_levels(json, "image_mean", -1000, v->mean, err) &&
           read_levels(json, "image_std", 1e-3, v->deviation, err) && check_steps(json, err);
}
