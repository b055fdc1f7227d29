/* The server's side of TLS 1.2 and 1.3. Loop thread only. */
#pragma once

#include <event2/bufferevent.h>

#include "base/error.h"

typedef struct ssl_ctx_st tls_identity;

/* From PEM files: the certificate followed by its chain, and a key without a passphrase. */
tls_identity *tls_load(const char *cert_path, const char *key_path, error *err);
void tls_free(tls_identity *identity);

/* The result owns `fd`, and gives no byte before the handshake is done. */
struct bufferevent *tls_accept(tls_identity *identity, struct event_base *base, int fd);

/* Tells the peer that nothing more will be written. */
void tls_finish(struct bufferevent *socket);
