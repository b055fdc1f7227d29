/* Writes one commit into the standard hub cache, as huggingface_hub does and under the same locks:
 *
 *   models--OWNER--NAME/blobs/DIGEST            a file's bytes; DIGEST.incomplete while they arrive
 *                       snapshots/COMMIT/FILE   a link to them
 *                       .no_exist/COMMIT/FILE   says that the commit has no such file
 *                       refs/REVISION           the commit of a branch or tag */
#pragma once

#include "deploy/baton/cli/remote.h"

typedef struct {
    remote *remote;
    bool verify; /* reads files that are already there, instead of trusting their size */
    char *repository, *snapshot, *locks;
} store;

/* Close it even after a failure. */
bool store_open(store *s, remote *r, bool verify, error *err);
void store_close(store *s);

/* Downloads whichever of the files are missing, if the disk has room for them all. */
bool store_add(store *s, const remote_file *const *files, size_t n_files, error *err);

bool store_mark_absent(store *s, const char *file_name, error *err);

/* Points the revision's ref at the commit. One that is the commit gets none. */
bool store_publish(store *s, error *err);
