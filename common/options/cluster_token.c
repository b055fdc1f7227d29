#include "options/cluster_token.h"

#include <ctype.h>

#include "base/file.h"
#include "base/net.h"
#include "base/utf8.h"

/* Whoever sees one signed message can test guesses at leisure, so a short token protects nothing. */
enum { MIN_TOKEN_BYTES = 16, MAX_TOKEN_FILE_BYTES = 4096 };

/* Raw bytes would not survive as a variable or in an editor, and UTF-16 would differ from the same text
 * elsewhere. */
static bool is_printable(const char *token, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (iscntrl((unsigned char)token[i]) && !isspace((unsigned char)token[i]))
            return false;
    return utf8_is_valid((text_span){token, length});
}

/* A secret made with `echo` ends in a newline, which reaches one host in a file and another in a variable. */
static bool derive_key(const char *token, size_t length, cluster_key *key, error *err)
{
    while (length && isspace((unsigned char)token[length - 1]))
        length--;
    if (length < MIN_TOKEN_BYTES)
        return FAIL(err, "the cluster token needs at least %d characters; try `openssl rand -hex 32`",
                    MIN_TOKEN_BYTES);
    if (!is_printable(token, length))
        return FAIL(err, "the cluster token must be printable text, in UTF-8; try `openssl rand -hex 32`");
    *key = cluster_key_from(token, length);
    return true;
}

static bool read_key(const char *path, cluster_key *key, error *err)
{
    buf text = {0};
    bool ok = file_read_text(path, MAX_TOKEN_FILE_BYTES, &text, err) &&
              derive_key(text.data, text.length, key, err);
    if (!ok)
        error_prefix(err, "--cluster-token-file");
    buf_free(&text);
    return ok;
}

static bool stays_on_loopback(const char *host, error *err)
{
    net_address address;
    if (!net_resolve_local(host, 0, &address, err)) {
        error_prefix(err, "--control-host");
        return false;
    }
    return net_is_loopback(&address) ||
           FAIL(err,
                "--control-host %s would let anyone who reaches it join the cluster or send it work: set "
                "--cluster-token or --cluster-token-file, or accept that with --insecure-cluster on",
                host);
}

bool cluster_token_apply(options *o, error *err)
{
    if (o->cluster_token && o->cluster_token_file)
        return FAIL(err, "--cluster-token and --cluster-token-file are both set; keep one");
    if (o->cluster_token)
        return derive_key(o->cluster_token, strlen(o->cluster_token), &o->cluster_key, err);
    if (o->cluster_token_file)
        return read_key(o->cluster_token_file, &o->cluster_key, err);
    return o->insecure_cluster || stays_on_loopback(o->control_host, err);
}
