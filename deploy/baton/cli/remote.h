/* One model's repository on the hub, pinned to the commit that a revision named when it was opened. */
#pragma once

#include "base/sha256.h"
#include "base/vec.h"
#include "deploy/baton/client/http.h"
#include "hub/hub.h"

typedef enum { CHECK_SIZE, CHECK_GIT_SHA1, CHECK_SHA256 } file_check;

typedef struct {
    char *name; /* safe in a path and in a URL */
    int64_t size;
    file_check check;
    char digest[SHA256_HEX_SIZE]; /* in hex; empty under CHECK_SIZE */
} remote_file;

typedef struct {
    const char *name, *revision;
    char *endpoint, *token;
    int stall_s;
    http_client *http;
    char commit[HUB_COMMIT_DIGITS + 1];
    VEC(remote_file) files; /* those at the repository's top, or one folder below it */
} remote;

typedef enum { FETCH_DONE, FETCH_RETRY, FETCH_FAILED } fetch_result;

/* `r` starts zeroed, and is closed even after a failure. */
bool remote_open(remote *r, hub_source source, error *err);
void remote_close(remote *r);

const remote_file *remote_find(const remote *r, const char *file_name);

/* One try at a file's bytes from `first_byte` on. */
fetch_result remote_fetch(remote *r, const remote_file *file, int64_t first_byte, http_sink *sink,
                          void *context, error *err);

/* After FETCH_RETRY: says why and waits, or returns false once `n_failures` in a row are too many. */
bool remote_wait_to_retry(remote *r, int n_failures, const error *cause);
