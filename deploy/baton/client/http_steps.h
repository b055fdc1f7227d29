/* http_send in two steps, for a caller that runs many requests under libcurl's multi interface. */
#pragma once

#include <curl/curl.h>

#include "deploy/baton/client/http.h"

/* Returns the client's handle, ready to run, or NULL. The arguments must live until http_end. */
CURL *http_begin(http_client *client, const http_request *request, http_response *response, error *err);

/* Follows every http_begin that succeeded. `code` is how the handle's run ended. */
http_outcome http_end(http_client *client, CURLcode code);
