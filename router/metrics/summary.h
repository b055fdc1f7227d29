/* All that is kept and logged of a request. It holds no text of a prompt, a reply or a key. */
#pragma once

#include "router/access/keys.h"
#include "router/api/reply_format.h"
#include "router/cluster/cluster.h"
#include "router/tracing/context.h"

/* A request is in exactly one at any time, so their times add up to its own. */
typedef enum { STAGE_READ, STAGE_QUEUE, STAGE_PREFILL, STAGE_TRANSFER, STAGE_DECODE, N_STAGES } request_stage;

typedef enum {
    OUTCOME_OK,
    OUTCOME_CANCELLED,
    OUTCOME_INVALID,
    OUTCOME_UNAUTHORIZED,
    OUTCOME_REJECTED,
    OUTCOME_FAILED,
    N_OUTCOMES
} request_outcome;

typedef enum { FINISH_STOP, FINISH_LENGTH, FINISH_ABORT, FINISH_ERROR, N_FINISHES } finish_reason;

extern const char *const STAGE_NAMES[N_STAGES], *const OUTCOME_NAMES[N_OUTCOMES],
                                                    *const FINISH_NAMES[N_FINISHES];

enum { STATUS_CLIENT_LEFT = 499, SUMMARY_ID_SIZE = 129 };

/* One choice's way through the cluster. */
typedef struct {
    generation_route route; /* of the last attempt */
    request_stage stage;
    int64_t spent_us[N_STAGES];
    finish_reason finish;
} choice_course;

typedef struct {
    char id[SUMMARY_ID_SIZE];
    trace_context trace;
    uint64_t tenant; /* 0 without a valid key */
    char tenant_name[TENANT_NAME_SIZE];
    const char *path, *code; /* constants; `code` names an error, or is NULL */
    int status;              /* 0 while it runs */
    int64_t arrival_unix_us, arrival_us, total_us;
    int64_t first_token_us; /* since arrival; -1 without one */
    uint32_t n_choices, n_failovers;
    reply_usage usage;
    size_t predicted_tokens;
    char ignored_fields[IGNORED_FIELDS_SIZE];
    choice_course course; /* of the choice that ended last */
} request_summary;

request_outcome outcome_of_status(int status);

static inline bool summary_is_shown_to(const request_summary *s, const tenant *viewer)
{
    return viewer->is_operator || s->tenant == viewer->id;
}

/* Appends one JSON object, without a line break. */
void summary_write(const request_summary *s, buf *out);
