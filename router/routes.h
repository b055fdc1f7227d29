/* Decides who may ask for what, and answers or starts a call. Loop thread only. */
#pragma once

#include "router/service.h"

http_handlers routes_handlers(service *s);
