/* An admitted request, from its body to the last byte of its reply. Loop thread only. */
#pragma once

#include "router/api/endpoint.h"
#include "router/metrics/record.h"
#include "router/service.h"

/* Set up and free what calls share. */
void calls_open(service *s);
void calls_close(service *s);

/* Whether a request would be admitted now. */
bool call_has_room(const service *s, const tenant *t, api_error *err);

/* Admits a request that has room, and answers it in time. It ends the record. */
void call_start(service *s, http_exchange *x, const tenant *t, const api_endpoint *endpoint,
                request_record *record);

void call_fail_all(service *s, const api_error *err);
