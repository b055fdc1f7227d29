#include "base/hmac.h"

#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>

#include "base/alloc.h"
#include "base/error.h"

struct hmac {
    EVP_MAC *method;
    EVP_MAC_CTX *context;
};

cluster_key cluster_key_from(const char *token, size_t length)
{
    sha256 *hash = sha256_create();
    sha256_add(hash, token, length);
    cluster_key key = {true, sha256_finish(hash)};
    sha256_free(hash);
    return key;
}

hmac *hmac_create(const void *key, size_t length)
{
    char hash[] = "SHA256";
    OSSL_PARAM settings[] = {OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_DIGEST, hash, 0),
                             OSSL_PARAM_construct_end()};
    hmac *mac = xmalloc(sizeof *mac);
    mac->method = EVP_MAC_fetch(NULL, "HMAC", NULL);
    CHECK(mac->method);
    mac->context = EVP_MAC_CTX_new(mac->method);
    CHECK(mac->context && EVP_MAC_init(mac->context, key, length, settings));
    return mac;
}

void hmac_free(hmac *mac)
{
    if (!mac)
        return;
    EVP_MAC_CTX_free(mac->context);
    EVP_MAC_free(mac->method);
    free(mac);
}

void hmac_add(hmac *mac, const void *data, size_t length)
{
    CHECK(EVP_MAC_update(mac->context, data, length));
}

digest hmac_finish(hmac *mac)
{
    digest tag;
    size_t length;
    CHECK(EVP_MAC_final(mac->context, tag.bytes, &length, sizeof tag.bytes));
    CHECK(EVP_MAC_init(mac->context, NULL, 0, NULL));
    return tag;
}

bool hmac_verify(hmac *mac, const void *tag)
{
    digest expected = hmac_finish(mac);
    return CRYPTO_memcmp(expected.bytes, tag, sizeof expected.bytes) == 0;
}
