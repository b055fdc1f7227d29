/* A request's prompt as token ids. Time grows with the request's size, so large ones belong off the loop. */
#pragma once

#include "router/api/images.h"

/* A zeroed one is empty. */
typedef struct {
    token_vec tokens; /* with one placeholder for each image, until they are placed */
    chat_images images;
    uint64_t seed;
    buf text; /* as it was given, if it is to be echoed */
} api_prompt;

void prompt_free(api_prompt *prompt);

/* Renders `messages` and what else reaches the template. It looks into no image. */
bool prompt_from_chat(const served_model *m, const fields *request, api_prompt *out);

/* `value` is the field `prompt`, or an item of it: a string or a list of token ids. */
bool prompt_from_value(const served_model *m, const fields *request, const json_t *value, token_vec *out);
