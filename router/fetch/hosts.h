/* The hosts that images may be fetched from. Immutable, so any thread may use it. */
#pragma once

#include <curl/curl.h>

#include "base/error.h"

typedef struct host_list host_list;

/* From [*.]HOST[:PORT][,...], where *. stands for any subdomain and the port is 443 unless given. */
host_list *host_list_parse(const char *text, error *err);
void host_list_free(host_list *list);

/* The URL, for curl_url_cleanup, if it is https and its host is listed. Fetch this very object: another
 * parser might find another host in the same text. An error quotes only the host. */
CURLU *host_list_admit(const host_list *list, const char *url, error *err);
