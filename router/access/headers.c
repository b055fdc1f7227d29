#include "router/access/headers.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/net.h"
#include "base/random.h"

static const char SEPARATORS[] = ", ";

static const char *bearer_token(const http_exchange *x)
{
    static const char SCHEME[] = "Bearer ";
    const char *value = http_header(x, "Authorization");
    if (!value || strncasecmp(value, SCHEME, strlen(SCHEME)) != 0)
        return NULL;
    value += strlen(SCHEME);
    return value + strspn(value, " ");
}

tenant *access_authenticate(key_ring *ring, const http_exchange *x)
{
    tenant *bearer = key_ring_find(ring, bearer_token(x));
    return bearer ? bearer : key_ring_find(ring, http_header(x, "x-api-key"));
}

static bool is_harmless(const char *id)
{
    size_t length = 0;
    while (id[length] && (isalnum((unsigned char)id[length]) || strchr("-_.:/+=", id[length])))
        length++;
    return length && length <= HTTP_MAX_ID_LENGTH && !id[length];
}

void access_add_request_id(http_exchange *x)
{
    char minted[32];
    const char *id = http_header(x, "x-request-id");
    if (!id || !is_harmless(id)) {
        snprintf(minted, sizeof minted, "req_%016" PRIx64, random_id());
        id = minted;
    }
    http_set_id(x, id);
    http_add_header(x, "x-request-id", id);
    http_add_header(x, "request-id", id); /* where Anthropic's clients look */
}

/* Moves `*at` to the next item of a list, and returns its length, which is 0 at the end. */
static size_t next_item(const char **at)
{
    *at += strspn(*at, SEPARATORS);
    return strcspn(*at, SEPARATORS);
}

static bool allows_any(const char *origins)
{
    return origins && strcmp(origins, "*") == 0;
}

bool cors_check_origins(const char *origins, error *err)
{
    if (!origins || allows_any(origins))
        return true;
    for (size_t length; (length = next_item(&origins)); origins += length) {
        const char *end = origins + length, *mark = memmem(origins, length, "://", 3);
        if (!mark || mark == origins || mark + 3 == end || mark + 3 + strcspn(mark + 3, "/*") < end)
            return FAIL(err,
                        "\"%.*s\" is not an origin: give SCHEME://HOST[:PORT] without a path, or * alone",
                        (int)length, origins);
    }
    return true;
}

bool cors_allows(const char *origins, const http_exchange *x)
{
    const char *origin = http_header(x, "Origin");
    if (!origins || !origin)
        return false;
    if (allows_any(origins))
        return true;
    for (size_t length; (length = next_item(&origins)); origins += length)
        if (length == strlen(origin) && strncasecmp(origins, origin, length) == 0)
            return true;
    return false;
}

/* What follows the scheme of an origin, such as example.com:8000. */
static const char *authority_of(const char *origin)
{
    const char *mark = strstr(origin, "://");
    return mark ? mark + 3 : "";
}

/* A proxy may have rewritten Host, but no page can write Sec-Fetch-Site. */
bool access_origin_is_welcome(const char *origins, const http_exchange *x)
{
    const char *origin = http_header(x, "Origin"), *host = http_header(x, "Host");
    const char *site = http_header(x, "Sec-Fetch-Site");
    if (!origin || cors_allows(origins, x))
        return true;
    return site ? strcmp(site, "same-origin") == 0
                : host && *host && strcasecmp(authority_of(origin), host) == 0;
}

/* HOST or [HOST], before any port. */
static void read_name(const char *authority, char name[NET_HOST_SIZE])
{
    bool bracketed = authority[0] == '[';
    snprintf(name, NET_HOST_SIZE, "%.*s", (int)strcspn(authority + bracketed, bracketed ? "]" : ":, "),
             authority + bracketed);
}

bool access_host_is_local(const char *own_host, const char *origins, const http_exchange *x)
{
    const char *host = http_header(x, "Host");
    if (!host || allows_any(origins))
        return true;
    char name[NET_HOST_SIZE], listed[NET_HOST_SIZE];
    read_name(host, name);
    for (size_t length; origins && (length = next_item(&origins)); origins += length) {
        read_name(authority_of(origins), listed);
        if (strcasecmp(name, listed) == 0)
            return true;
    }
    net_address address;
    if (net_parse(name, 0, &address))
        return net_is_loopback(&address) || net_is_wildcard(&address);
    const char *dot = strrchr(name, '.');
    return strcasecmp(dot ? dot + 1 : name, "localhost") == 0 || strcasecmp(name, own_host) == 0;
}

bool cors_is_preflight(const http_exchange *x)
{
    return strcmp(http_method(x), "OPTIONS") == 0 && http_header(x, "Origin") &&
           http_header(x, "Access-Control-Request-Method");
}

void cors_add_headers(const char *origins, http_exchange *x)
{
    if (origins)
        http_add_header(x, "Vary", "Origin");
    if (!cors_allows(origins, x))
        return;
    http_add_header(x, "Access-Control-Allow-Origin", allows_any(origins) ? "*" : http_header(x, "Origin"));
    if (!cors_is_preflight(x)) {
        http_add_header(x, "Access-Control-Expose-Headers",
                        "x-request-id, request-id, retry-after, x-baton-decode, x-baton-prefill");
        return;
    }
    /* Named one by one, because a wildcard does not cover Authorization. */
    const char *wanted = http_header(x, "Access-Control-Request-Headers");
    if (wanted)
        http_add_header(x, "Access-Control-Allow-Headers", wanted);
    http_add_header(x, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    http_add_header(x, "Access-Control-Max-Age", "7200");
}
