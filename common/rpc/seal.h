/* Proves that a message comes from a holder of the cluster token. Private to this folder.
 *
 * A sealed message is a zero byte, which cannot start a protobuf, then an HMAC of its type's name and its
 * body, then the body. Without a token there is only the body. */
#pragma once

#include "base/hmac.h"

/* NULL without a token, which the other calls accept. */
hmac *seal_create(const cluster_key *key);

/* Bytes before the body. */
size_t seal_size(const hmac *mac);

/* Fills in the start of `message`, whose body is in place. `length` counts both. */
void seal_write(hmac *mac, const char *type, uint8_t *message, size_t length);

typedef enum { SEAL_GOOD, SEAL_MISSING, SEAL_WRONG, SEAL_UNEXPECTED } seal_verdict;

seal_verdict seal_check(hmac *mac, const char *type, const uint8_t *message, size_t length);
