/* The tools of a Responses request as plain functions. One in a namespace gets a longer name, and a custom
 * one takes its text as the argument "input". Any thread. */
#pragma once

#include "router/api/fields.h"

/* The function that stands for a search for more tools, which the client runs. */
#define TOOL_SEARCH "tool_search"

/* Reads `tools` and `tool_choice` into `request`. `origins` gets, for each function by its name,
 * {"name", "namespace" if any, "custom": true or false}, or {"search": true}. */
bool responses_read_tools(const fields *body, json_t *request, json_t *origins);

/* The `tools` of an input item, after those of the request. */
bool responses_add_tools(const fields *item, json_t *request, json_t *origins);

/* The function that an item's `name` and `namespace` stand for, which the caller owns; NULL on an error. */
json_t *responses_function_name(const fields *item);
