/* Anthropic's Messages API and OpenAI's Responses API, each a translation onto a chat completion. */
#pragma once

#include "router/api/endpoint.h"

extern const api_endpoint MESSAGES_ENDPOINT, MESSAGES_COUNT_ENDPOINT;
extern const api_endpoint RESPONSES_ENDPOINT, RESPONSES_COUNT_ENDPOINT;

extern const reply_format ANTHROPIC_FORMAT, RESPONSES_FORMAT;

/* Their clients send one large token limit whatever the prompt. This drops one that the context would cut. */
void dialect_loosen_limit(api_request *request, uint32_t max_context);
