/* All that a router knows of its model: no weights. Immutable once loaded, so any thread may use it. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/fingerprint.h"
#include "hub/hub.h"
#include "router/api/chat_traits.h"
#include "router/api/fields.h"

typedef struct {
    model_config config;
    char description[256];
    weights_name weights; /* empty if the folder lacks them */
    hub_commit commit;
    tokenizer *tokenizer;         /* NULL without one */
    chat_template *chat_template; /* NULL without one */
    chat_template *tools_writer;  /* NULL unless the chat template needs kimi_tools.h */
    chat_traits traits;
    json_t *template_defaults;                          /* may be NULL */
    bool allow_control_tokens;                          /* in the text of a chat */
    int max_images, max_image_tokens, image_memory_mib; /* as in options.h */
    bool random_weights, processed_logprobs;
    token_vec end_tokens;
    char *tokenizer_info; /* the body of /tokenizer_info */
    VEC(char *) names;    /* at least one */
    bool any_name;
} served_model;

/* As the flags give them. Only `model` is required. */
typedef struct {
    const char *model, *revision, *names, *template_path;
    const char *hf_overrides, *template_defaults; /* JSON objects */
    bool random_weights, processed_logprobs;
    const char *tool_format; /* NULL or "auto" detects it */
    bool allow_control_tokens;
    int max_images, max_image_tokens, image_memory_mib;
} served_model_settings;

served_model *served_model_load(const served_model_settings *settings, error *err);
void served_model_free(served_model *m);

/* Says what was found of the chat format, and what follows for requests. */
void served_model_log_formats(const served_model *m);

bool served_model_has_name(const served_model *m, const char *name, api_error *err);

/* The name that a request's `model` field asks for, which belongs to `m` or to the request. */
const char *served_model_read_name(const served_model *m, const fields *request);
