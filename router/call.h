/* An admitted request, from its body to the last byte of its reply. Loop thread only. */
#pragma once

#include "router/service.h"

typedef enum { CALL_CHAT, CALL_TEXT, CALL_TOKENIZE, CALL_DETOKENIZE } call_kind;

/* Admits the request or refuses it, and answers it in time either way. */
void call_start(service *s, http_exchange *x, call_kind kind);

void call_fail_all(service *s, const api_error *err);
