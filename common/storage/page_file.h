/* The file that holds one rank's share of one page, as docs/caching.md describes it. Any thread. */
#pragma once

#include "base/error.h"
#include "base/sha256.h"

/* Any change to the bytes of a file takes a new one. */
enum { PAGE_FILE_VERSION = 1 };

enum { PAGE_FILE_BLOCK = 4096 };

/* What all of one rank's files have in common. */
typedef struct {
    digest share; /* names the weights, the cache plan, the numeric class and the rank's part of a page */
    size_t page_bytes; /* a multiple of 8 */
} page_file_kind;

size_t page_file_bytes(const page_file_kind *kind);

/* `page` is aligned to a block, and has room for whole blocks. The file is new, and only its user's. A
 * failure sets errno too. */
bool page_file_write(const char *path, const page_file_kind *kind, const digest *key, const void *page,
                     error *err);

/* False unless the file is that very page, whole. `page` is overwritten either way. */
bool page_file_read(const char *path, const page_file_kind *kind, const digest *key, void *page);
