/* HMAC-SHA256 with a context that is reused. Each belongs to one thread. */
#pragma once

#include <stdbool.h>

#include "base/sha256.h"

/* What the processes of one cluster share: the digest of its token. Zeroed when there is no token. */
typedef struct {
    bool present;
    digest secret;
} cluster_key;

cluster_key cluster_key_from(const char *token, size_t length);

typedef struct hmac hmac;

hmac *hmac_create(const void *key, size_t length);
void hmac_free(hmac *mac);
void hmac_add(hmac *mac, const void *data, size_t length);

/* Both also start the next message. The comparison takes the same time wherever the tags differ. */
digest hmac_finish(hmac *mac);
bool hmac_verify(hmac *mac, const void *tag);
