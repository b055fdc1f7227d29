/* The tools of a chat request, and what it says about calling them. */
#pragma once

#include "router/api/fields.h"
#include "router/parse/tool_grammar.h"

typedef enum { CALLS_NEVER, CALLS_ALLOWED, CALLS_REQUIRED } call_policy;

/* Its pointers are into the request. */
typedef struct {
    call_policy policy;
    bool has_tools, single_call;
    bool restricted; /* free calls would not do: a tool is strict, or some tool may not be called */
    VEC(callable_tool) callable;
} tool_plan;

/* For a request whose `tools` the template has taken. Free `out->callable` even after a failure. */
bool tool_plan_read(const fields *request, tool_plan *out);
