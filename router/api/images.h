/* A chat's images, from the parts that give them to the runs of tokens that stand for them. Any thread. */
#pragma once

#include "image/image.h"
#include "router/api/served_model.h"

typedef struct {
    char name[sizeof(fields){0}.path]; /* the part's path in the request, as the client wrote it */
    json_t *url;
    bool low_detail;
    bool beside_user;       /* in a message of the user or a tool */
    size_t n_stored_pixels; /* once placed */
    buf file;               /* once fetched or decoded, and until it is prepared */
} image_source;

/* A zeroed one has none. */
typedef struct {
    VEC(image_source) sources;
    prompt_image_vec placed; /* one for each source, after images_place */
} chat_images;

void chat_images_free(chat_images *images);

/* The `image_url` part that stands for another API's `part`. It takes `url`; the caller owns the result. */
json_t *images_translate_part(const fields *part, json_t *url);

/* Adds the source of an `image_url` part. */
bool images_read_part(const fields *part, bool beside_user, chat_images *images);

/* Whether the model and the operator allow these images. */
bool images_check_allowed(const served_model *m, const chat_images *images, api_error *err);

/* Whether `tokens`, which come from the field `key`, have one placeholder for each image, and no other. */
bool images_check_placeholders(const served_model *m, const chat_images *images, const token_vec *tokens,
                               const fields *request, const char *key);

/* Measures each image, and repeats its placeholder for each of its cells. It decodes data URLs, but no
 * pixels; the files of other URLs must have been fetched. */
bool images_place(const served_model *m, chat_images *images, token_vec *tokens, api_error *err);

/* What images_prepare keeps for one token, and for all of them. */
size_t images_cell_bytes(const served_model *m);
size_t images_pixel_bytes(const served_model *m, const chat_images *images);

/* Turns one placed image's file into its pixels. */
bool images_prepare(const served_model *m, chat_images *images, size_t index, api_error *err);

static inline image_file image_source_file(const image_source *source)
{
    return (image_file){(const uint8_t *)buf_text(&source->file), source->file.length};
}

/* Sets a 400 that names the image, and returns false. */
bool image_source_refuse(const image_source *source, const error *why, api_error *err);

/* Whether a tool's image may be left out for a text model. Anthropic's clients are told instead, and recover.
 */
bool images_may_omit(const fields *part);
