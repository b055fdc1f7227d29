/* Brings one file from the hub, and checks it against the hub's size and digest. */
#pragma once

#include "deploy/baton/cli/remote.h"

/* Resumes from whatever `partial_path` holds, and renames it to `path` once it is right and on disk. The
 * caller keeps other processes away from both. */
bool download_file(remote *r, const remote_file *file, const char *partial_path, const char *path,
                   error *err);

/* Reads all of `path`. */
bool download_is_intact(const remote_file *file, const char *path);
