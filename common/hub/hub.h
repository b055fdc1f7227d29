/* Finds a model on disk: a folder, or OWNER/NAME in the standard Hugging Face cache. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* A router does without the weights, as does a worker that makes them up. */
typedef enum { HUB_WHOLE_MODEL, HUB_WITHOUT_WEIGHTS } hub_parts;

typedef struct {
    const char *model;
    const char *revision; /* passes hub_is_revision; NULL for main, or else the one commit that has no ref */
} hub_source;

/* The folder that holds those parts of the model, which the caller frees. Never uses the network. For a hub
 * name that is not downloaded, the error says to run `baton pull`. */
char *hub_locate_parts(hub_source source, hub_parts parts, error *err);

/* Whether `model` is a well-formed OWNER/NAME. A folder of that name comes first in hub_locate_parts. */
bool hub_is_name(const char *model);

/* What may become part of a path: a commit or digest of `n_digits`, and a file at a repository's top. */
bool hub_is_hex(const char *text, size_t n_digits);
bool hub_is_file_name(const char *name);

/* Whether it could be a branch, a tag or a commit, as in refs/pr/3. */
bool hub_is_revision(const char *revision);

enum { HUB_COMMIT_DIGITS = 40 };

typedef struct {
    char text[HUB_COMMIT_DIGITS + 1];
} hub_commit;

/* Empty unless the folder is a snapshot in a hub cache. */
hub_commit hub_commit_of(const char *folder);

/* Paths, which need not exist, for the caller to free: HF_HOME or its default, and a model's cache. */
char *hub_home(void);
char *hub_repository_folder(const char *name);

/* An object whose keys are the files that a model.safetensors.index.json refers to. The caller owns it. */
json_t *hub_read_shard_names(const char *index_path, error *err);
