/* What the dialects share in making a chat-completions request, and in naming its errors. Any thread. */
#pragma once

#include "router/api/content.h"
#include "router/api/known_fields.h"
#include "router/api/prompt.h"

/* As FIELD_FAIL, for what is valid in the API but not served here. */
#define FIELD_UNSUPPORTED(f, ...)                                                                            \
    (field_fail((f), __VA_ARGS__), (f)->err->code = "unsupported_parameter", false)

/* A request with every field but the dialect's own, which the caller owns; or NULL. */
json_t *translation_begin(const fields *body, api_set dialect);

/* Has the request log name "KEY.WHAT" among the ignored fields. */
void translation_note_ignored(json_t *request, const char *key, const json_t *what);

/* Copies a field unless it is absent. */
void translation_copy(const fields *from, const char *key, json_t *to, const char *new_key);

/* Refuses the field unless it is absent, false or empty. */
bool translation_refuse(const fields *f, const char *key, const char *why);

/* Appends a field that is absent, a string or a list of text parts. */
bool translation_read_text(const fields *f, const char *key, buf *out);

/* As that, for a field whose parts may be images too. */
bool translation_read_content(const fields *f, const char *key, chat_content *out);

/* The chat part for an `image` block or an `input_image`, which the caller owns; or NULL. */
json_t *translation_read_image(const fields *part);

/* Adds a function with the description and strictness of `tool`. `schema` may be NULL. */
bool translation_add_tool(json_t *request, const fields *tool, const json_t *name, const json_t *schema);

/* What names a function in `tool_choice`. The caller owns it. */
json_t *translation_tool_reference(const json_t *name);

/* From {"type": "text", "json_object" or "json_schema", "schema": ...} in the field `key`. */
bool translation_read_format(const fields *f, const char *key, json_t *request);

/* For a route that counts tokens. */
bool translation_read_prompt(const served_model *m, const fields *request, api_prompt *out);

/* A part of a chat request's field path, and what the dialect calls it. A list ends with a zeroed one. */
typedef struct {
    const char *chat, *own;
} field_name;

api_error translation_rename(const api_error *err, const field_name *names);
