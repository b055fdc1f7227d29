/* The test model as a router sees it, and requests to it. In JSON text here, ' stands for ". */
#pragma once

#include "router/api/request.h"

/* For cmocka_run_group_tests: the state is the served_model. */
int fixture_load_model(void **state);
int fixture_free_model(void **state);

/* A small valid request with the members in `extra` added or replaced. */
api_request *fixture_try_request(const served_model *m, api_kind kind, const char *extra, api_error *err);
api_request *fixture_request(const served_model *m, api_kind kind, const char *extra);

json_t *fixture_parse(const char *text);

/* Of a chat with these members. In `part`, added tokens are shown in «», and $ follows the last token. */
void expect_prompt(const served_model *m, const char *members, const char *part);
void expect_thought(const served_model *m, const char *members, thought_state wanted);
