#include "rpc/seal.h"

#include <string.h>

enum { SEAL_MARK = 0, SEAL_BYTES = 1 + SHA256_BYTES };

hmac *seal_create(const cluster_key *key)
{
    return key->present ? hmac_create(&key->secret, sizeof key->secret) : NULL;
}

size_t seal_size(const hmac *mac)
{
    return mac ? SEAL_BYTES : 0;
}

/* With its type, so that a worker's message cannot be played back to a worker as a router's. */
static void add_body(hmac *mac, const char *type, const uint8_t *message, size_t length)
{
    hmac_add(mac, type, strlen(type) + 1);
    hmac_add(mac, message + SEAL_BYTES, length - SEAL_BYTES);
}

void seal_write(hmac *mac, const char *type, uint8_t *message, size_t length)
{
    if (!mac)
        return;
    add_body(mac, type, message, length);
    digest tag = hmac_finish(mac);
    message[0] = SEAL_MARK;
    memcpy(message + 1, &tag, sizeof tag);
}

seal_verdict seal_check(hmac *mac, const char *type, const uint8_t *message, size_t length)
{
    bool sealed = length >= SEAL_BYTES && message[0] == SEAL_MARK;
    if (!mac)
        return sealed ? SEAL_UNEXPECTED : SEAL_GOOD;
    if (!sealed)
        return SEAL_MISSING;
    add_body(mac, type, message, length);
    return hmac_verify(mac, message + 1) ? SEAL_GOOD : SEAL_WRONG;
}
