/* The page files in a cache folder, of every model, oldest first: ROOT/SHARE/KEY, both in hexadecimal.
 * Nothing else there is counted or deleted, but for the remains of unfinished writes and flushes. */
#pragma once

#include "base/error.h"
#include "base/sha256.h"
#include "base/vec.h"

#define UNFINISHED_SUFFIX ".part"

typedef struct {
    digest key;
    uint64_t share;
    int64_t used_ns; /* its modification time */
} disk_entry;

typedef struct {
    VEC(disk_entry) entries;
    size_t n_taken; /* leading ones, which no longer count */
    uint64_t bytes; /* when it was made, with writes that were under way */
} disk_catalog;

/* The caller frees these. */
char *disk_share_path(const char *root, uint64_t share);
char *disk_entry_path(const char *root, const disk_entry *entry);

disk_catalog disk_catalog_scan(const char *root);

/* Renames every share's folder, so that its pages are gone at once and for good. Any scan deletes them. */
bool disk_catalog_set_aside(const char *root, error *err);

void disk_catalog_add(disk_catalog *c, disk_entry newest);
bool disk_catalog_take_oldest(disk_catalog *c, disk_entry *out);

/* Of a regular file, or false. */
bool disk_file_status(int folder_fd, const char *path, uint64_t *bytes, int64_t *modified_ns);

int64_t disk_now_ns(void);
