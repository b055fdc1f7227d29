/* What one request may cost the router. Its fields are each bounded, but costs are products of them. */
#pragma once

#include "base/allowance.h"
#include "router/api/request.h"

enum {
    BUDGET_BYTES = 256 << 20,         /* to read it, and then for what its client has not been sent yet */
    BUDGET_WORK_MS = 3000,            /* to parse, render, tokenize and compile it */
    BUDGET_REPEATED_TOKENS = 1 << 22, /* each choice after a prompt's first sends it to a worker again */
    BUDGET_ECHOED_SCORES = 1 << 20,   /* log-probabilities of echoed tokens and their alternatives */
    BUDGET_ECHOED_BYTES = 32 << 20,   /* of the request's own text, in all choices together */
};

static inline allowance budget_for_reading(const atomic_bool *withdrawn)
{
    return (allowance){
        .bytes = BUDGET_BYTES, .work_ns = BUDGET_WORK_MS * (size_t)1000000, .withdrawn = withdrawn};
}

/* Whether the reading stayed within its allowance. If not, this error replaces any other. */
bool budget_check_reading(const allowance *used, api_error *err);

/* Sets the request's `held_bytes` and `echoed_bytes`. Time grows with its size. */
void budget_measure(api_request *r, const tokenizer *t);

/* Refuses a request whose choices are sure to go over the budget. */
bool budget_check_request(const api_request *r, api_error *err);

/* For a reply that keeps so many bytes for its client. */
bool budget_check_reply(size_t n_bytes, api_error *err);
