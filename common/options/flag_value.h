/* A flag's value, from text to its field. For this folder only. */
#pragma once

#include "options/flags.h"

static inline bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The value as --help shows it; empty if there is none. */
const char *flag_shape(const flag *f);

/* One of a list such as "enforce-eager=off -q". */
typedef struct {
    char name[64], value[64]; /* `value` may be empty */
} flag_word;

/* Moves `*list`, which may be NULL, past its first word. False at its end. */
bool flag_next_word(const char **list, flag_word *out);

bool flag_store(const flag *f, const char *text, void *settings, error *err);

/* Sets one member of a FLAG_JSON, at a `path` such as "a.b". Text that is not JSON is a string. */
bool flag_store_member(const flag *f, const char *path, const char *text, void *settings, error *err);
