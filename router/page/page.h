/* The live page: index.html at /, and its other files under /page/. They hold nothing about the
 * cluster, so they need no key. Loop thread only. */
#pragma once

#include "router/http/server.h"

/* Answers a GET or HEAD of one of those files. For any other request it does nothing, and returns false. */
bool page_serve(http_exchange *x);
