/* The headers that say who calls, from which web origin, and under which id. Loop thread only. */
#pragma once

#include "router/access/keys.h"
#include "router/http/server.h"

/* The tenant whose key the request bears as a bearer token or in x-api-key, or NULL. */
tenant *access_authenticate(key_ring *ring, const http_exchange *x);

/* Gives the reply the request's own id if that is harmless, or else a new one. */
void access_add_request_id(http_exchange *x);

/* `origins` is "*", a list with commas, or NULL for none. */
bool cors_check_origins(const char *origins, error *err);
bool cors_allows(const char *origins, const http_exchange *x);

/* False if a page sent the request that is neither the server's own nor from one of `origins`. */
bool access_origin_is_welcome(const char *origins, const http_exchange *x);

/* False if the request calls a server on loopback by a stranger's name, as a page does whose name has been
 * pointed at this machine (DNS rebinding). The hosts of `origins` are no strangers. */
bool access_host_is_local(const char *own_host, const char *origins, const http_exchange *x);

/* A browser's question whether it may send a request. It bears no key. */
bool cors_is_preflight(const http_exchange *x);

/* Adds what lets a page from an allowed origin send the request and read the reply. */
void cors_add_headers(const char *origins, http_exchange *x);
