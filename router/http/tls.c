#include "router/http/tls.h"

#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

#include "base/log.h"

/* OpenSSL would ask on the terminal. */
static int no_passphrase(char *out, int size, int writing, void *asked)
{
    (void)out, (void)size, (void)writing;
    *(bool *)asked = true;
    return -1;
}

static const char *cause(void)
{
    unsigned long code = ERR_peek_error();
    const char *text =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return text ? text : "unknown error";
}

static bool read_files(SSL_CTX *context, const char *cert_path, const char *key_path, error *err)
{
    ERR_clear_error();
    if (SSL_CTX_use_certificate_chain_file(context, cert_path) != 1)
        return FAIL(err, "cannot read a PEM certificate from %s: %s", cert_path, cause());
    bool asked = false;
    SSL_CTX_set_default_passwd_cb(context, no_passphrase);
    SSL_CTX_set_default_passwd_cb_userdata(context, &asked);
    bool loaded = SSL_CTX_use_PrivateKey_file(context, key_path, SSL_FILETYPE_PEM) == 1;
    SSL_CTX_set_default_passwd_cb_userdata(context, NULL);
    if (!loaded && ERR_GET_LIB(ERR_peek_error()) != ERR_LIB_X509)
        return FAIL(err, "cannot read a PEM private key from %s: %s", key_path,
                    asked ? "it has a passphrase, which `openssl pkey` can remove" : cause());
    if (!loaded || SSL_CTX_check_private_key(context) != 1)
        return FAIL(err, "the key in %s does not belong to the first certificate in %s", key_path, cert_path);
    if (X509_cmp_current_time(X509_get0_notAfter(SSL_CTX_get0_certificate(context))) < 0)
        log_warn("the certificate in %s has expired", cert_path);
    return true;
}

tls_identity *tls_load(const char *cert_path, const char *key_path, error *err)
{
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    CHECK(context && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION));
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_CIPHER_SERVER_PREFERENCE);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS); /* most connections are quiet most of the time */
    if (read_files(context, cert_path, key_path, err))
        return context;
    SSL_CTX_free(context);
    return NULL;
}

void tls_free(tls_identity *identity)
{
    SSL_CTX_free(identity);
}

struct bufferevent *tls_accept(tls_identity *identity, struct event_base *base, int fd)
{
    SSL *session = SSL_new(identity);
    CHECK(session);
    return bufferevent_openssl_socket_new(base, fd, session, BUFFEREVENT_SSL_ACCEPTING,
                                          BEV_OPT_CLOSE_ON_FREE);
}

void tls_finish(struct bufferevent *socket)
{
    SSL_shutdown(bufferevent_openssl_get_ssl(socket));
    ERR_clear_error();
}
