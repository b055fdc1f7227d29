/* Tells a model of tools, past calls and their results where its chat template would drop them. Any thread.
 */
#pragma once

#include "router/api/served_model.h"

/* The format of this request's calls, or NULL if they are not parsed. A grammar can make any model write a
 * call, so one that is `forced` always has a format. */
const tool_format *tool_listing_format(const chat_traits *traits, bool forced);

/* Refuses a request whose tools the model could not call. */
bool tool_listing_check(const chat_traits *traits, const fields *request);

/* Replaces the `messages` of a template's variables if they need it, and changes nothing that they hold. The
 * markup that it adds is not guarded. */
void tool_listing_add(const chat_traits *traits, const json_t *request, json_t *variables);
