/* Anthropic's Messages API and OpenAI's Responses API, each a translation onto a chat completion. */
#pragma once

#include "router/api/endpoint.h"

extern const api_endpoint MESSAGES_ENDPOINT, MESSAGES_COUNT_ENDPOINT;
extern const api_endpoint RESPONSES_ENDPOINT, RESPONSES_COUNT_ENDPOINT;

extern const reply_format ANTHROPIC_FORMAT, RESPONSES_FORMAT;
