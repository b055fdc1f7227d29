/* The tools of a Responses request as plain functions. One in a namespace gets a longer name, and a custom
 * one takes its text as the argument "input". Any thread. */
#pragma once

#include "router/api/fields.h"

/* Reads `tools` and `tool_choice` into `request`. `origins` gets, for each function by its name,
 * {"name", "namespace" if any, "custom": true or false}. */
bool responses_read_tools(const fields *body, json_t *request, json_t *origins);

/* The function that an item's `name` and `namespace` stand for, which the caller owns; NULL on an error. */
json_t *responses_function_name(const fields *item);
