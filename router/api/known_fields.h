/* The one list of the fields that a request's body may have, here or at other servers, and of what each API
 * does with them. One that would change the answer is honoured or refused, never ignored. Any thread. */
#pragma once

#include "router/api/fields.h"

enum { ON_CHAT = 1, ON_TEXT = 2, ON_MESSAGES = 4, ON_RESPONSES = 8 };
typedef unsigned api_set;

enum { IGNORED_FIELDS_SIZE = 160 };

/* False, naming the field, if the request uses one that `api` refuses. Then gives each field that has another
 * server's spelling its own name, in the request's object. */
bool known_fields_check(const fields *request, api_set api);

/* Removes the fields that a dialect translates by itself. What is left is for the chat request. */
void known_fields_remove_own(json_t *body, api_set dialect);

/* The names of the fields that have no effect, as the items of a JSON list, as far as they fit. */
void known_fields_list_ignored(const json_t *request, api_set api, char out[IGNORED_FIELDS_SIZE]);
