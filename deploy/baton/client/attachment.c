#include "deploy/baton/client/attachment.h"

#include <openssl/evp.h>
#include <string.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/macros.h"

enum { MAX_FILE_BYTES = 256 << 20 };

/* The router tells the format from the bytes, so no media type is claimed. */
static json_t *read_as_url(const char *path, error *err)
{
    buf file = {0};
    json_t *url = NULL;
    if (file_read_text(path, MAX_FILE_BYTES, &file, err)) {
        uint8_t *encoded = xmalloc(CEIL_DIV(file.length, 3) * 4 + 1);
        EVP_EncodeBlock(encoded, (const uint8_t *)buf_text(&file), (int)file.length);
        url = json_pack("s+", "data:application/octet-stream;base64,", encoded);
        free(encoded);
    }
    buf_free(&file);
    return url;
}

bool attachment_add(json_t *parts, const char *source, error *err)
{
    bool is_url = strncmp(source, "https://", strlen("https://")) == 0;
    json_t *url = is_url ? json_string(source) : read_as_url(source, err);
    if (!url)
        return is_url && FAIL(err, "the image's URL is not valid UTF-8");
    json_array_append_new(parts, json_pack("{ss,s{so}}", "type", "image_url", "image_url", "url", url));
    return true;
}
