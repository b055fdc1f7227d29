#include "cache/page_key.h"

#include <string.h>

digest page_key_root(sha256 *hash, const char *salt, size_t salt_length, const char *foreign_class)
{
    sha256_add(hash, foreign_class, strlen(foreign_class) + 1);
    sha256_add(hash, salt, salt_length);
    return sha256_finish(hash);
}

void page_key_chain(sha256 *hash, const digest *root, const int32_t *tokens, size_t n_tokens, bool drafting,
                    digest *keys)
{
    for (size_t page = 0; page < page_key_count(n_tokens); page++) {
        sha256_add(hash, page ? &keys[page - 1] : root, sizeof *root);
        sha256_add(hash, tokens + page * PAGE_TOKENS, (PAGE_TOKENS + (size_t)drafting) * sizeof *tokens);
        keys[page] = sha256_finish(hash);
    }
}
