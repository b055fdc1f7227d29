#include "router/fetch/hosts.h"

#include <strings.h>

#include "base/vec.h"

typedef struct {
    char *host, *port; /* for curl_free */
    bool subdomains;
} origin;

struct host_list {
    VEC(origin) origins;
};

static void origin_free(origin *o)
{
    curl_free(o->host);
    curl_free(o->port);
}

/* libcurl would rewrite any other name after it has been checked. */
static bool is_ascii(const char *host)
{
    while (*host > 0 && *host < 0x7f && *host != '%')
        host++;
    return !*host;
}

/* NULL unless it is an https URL without credentials. Free `out` either way. */
static CURLU *parse_url(const char *text, origin *out)
{
    CURLU *url = curl_url();
    CHECK(url);
    if (strncasecmp(text, "https://", strlen("https://")) == 0 &&
        !curl_url_set(url, CURLUPART_URL, text, CURLU_DISALLOW_USER | CURLU_ALLOW_SPACE | CURLU_URLENCODE) &&
        !curl_url_get(url, CURLUPART_HOST, &out->host, 0) && is_ascii(out->host) &&
        !curl_url_get(url, CURLUPART_PORT, &out->port, CURLU_DEFAULT_PORT))
        return url;
    curl_url_cleanup(url);
    return NULL;
}

static bool add_entry(host_list *list, const char *entry, error *err)
{
    origin o = {.subdomains = strncmp(entry, "*.", 2) == 0};
    const char *name = o.subdomains ? entry + 2 : entry;
    char *text = xformat("https://%s", name);
    CURLU *url = strpbrk(name, "/?#*") ? NULL : parse_url(text, &o);
    bool ok = url || FAIL(err, "\"%.100s\" is not HOST, HOST:PORT or *.DOMAIN", entry);
    vec_push(&list->origins, o);
    curl_url_cleanup(url);
    free(text);
    return ok;
}

host_list *host_list_parse(const char *text, error *err)
{
    host_list *list = xcalloc(1, sizeof *list);
    char *copy = xstrdup(text), *rest;
    bool ok = true;
    for (const char *entry = strtok_r(copy, ", ", &rest); ok && entry; entry = strtok_r(NULL, ", ", &rest))
        ok = add_entry(list, entry, err);
    free(copy);
    if (ok)
        return list;
    host_list_free(list);
    return NULL;
}

void host_list_free(host_list *list)
{
    if (!list)
        return;
    for (size_t i = 0; i < list->origins.count; i++)
        origin_free(&list->origins.items[i]);
    vec_free(&list->origins);
    free(list);
}

static bool covers(const origin *listed, const origin *asked)
{
    const char *host = asked->host;
    size_t length = strlen(host), domain_length = strlen(listed->host);
    if (listed->subdomains) {
        if (length <= domain_length || host[length - domain_length - 1] != '.')
            return false;
        host += length - domain_length;
    }
    return strcasecmp(host, listed->host) == 0 && strcmp(asked->port, listed->port) == 0;
}

CURLU *host_list_admit(const host_list *list, const char *url, error *err)
{
    origin asked = {0};
    CURLU *parsed = parse_url(url, &asked);
    bool listed = false;
    for (size_t i = 0; parsed && i < list->origins.count; i++)
        listed |= covers(&list->origins.items[i], &asked);
    if (!parsed)
        error_set(err, "only well-formed https URLs without a user name are fetched");
    else if (!listed)
        error_set(err, "%.100s:%s is not among this server's --image-hosts", asked.host, asked.port);
    origin_free(&asked);
    if (listed)
        return parsed;
    curl_url_cleanup(parsed);
    return NULL;
}
