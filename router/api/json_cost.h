/* What JSON takes once it is parsed, which can be 75 times its text. */
#pragma once

#include <jansson.h>

/* As json_loadb, for text that came in a request. It first charges the thread's allowance for the values, and
 * parses nothing if that is refused. The characters of strings are left to the limits on bodies. */
json_t *json_load_charged(const char *text, size_t length, size_t flags, json_error_t *why);

/* About the bytes that `value`, which may be NULL, keeps in use. */
size_t json_held_bytes(const json_t *value);
