#include "base/sha256.h"

#include <openssl/evp.h>
#include <stdio.h>

#include "base/alloc.h"
#include "base/error.h"

struct sha256 {
    EVP_MD *method;
    EVP_MD_CTX *context;
};

sha256 *sha256_create(void)
{
    sha256 *hash = xmalloc(sizeof *hash);
    hash->method = EVP_MD_fetch(NULL, "SHA256", NULL);
    hash->context = EVP_MD_CTX_new();
    CHECK(hash->method && hash->context && EVP_DigestInit_ex2(hash->context, hash->method, NULL));
    return hash;
}

void sha256_free(sha256 *hash)
{
    if (!hash)
        return;
    EVP_MD_CTX_free(hash->context);
    EVP_MD_free(hash->method);
    free(hash);
}

void sha256_add(sha256 *hash, const void *data, size_t length)
{
    CHECK(EVP_DigestUpdate(hash->context, data, length));
}

digest sha256_finish(sha256 *hash)
{
    digest d;
    CHECK(EVP_DigestFinal_ex(hash->context, d.bytes, NULL));
    CHECK(EVP_DigestInit_ex2(hash->context, hash->method, NULL));
    return d;
}

void digest_to_hex(const digest *d, char hex[SHA256_HEX_SIZE])
{
    for (size_t i = 0; i < SHA256_BYTES; i++)
        snprintf(hex + 2 * i, 3, "%02x", d->bytes[i]);
}
