/* A worker's agreement with one router about which requests exist. The router names it in every message, and
 * either side may end it, which ends all its requests. It is given the time. A zeroed one has none yet. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SESSIONS_REMEMBERED = 8 };

typedef struct {
    uint64_t id;    /* 0 until the router has spoken */
    uint32_t epoch; /* sent in each Status; a new one makes the router start afresh */
    int64_t heard_ms;
    uint64_t ended[SESSIONS_REMEMBERED];
    uint32_t n_ended;
} session;

typedef enum {
    SESSION_GOES_ON,
    SESSION_REPLACED, /* the requests before this message are void */
    SESSION_STALE,    /* this message is void */
} session_verdict;

session_verdict session_hear(session *s, uint64_t id, int64_t now_ms);

/* Messages may have been lost. True if that ends a session, and so its requests. */
bool session_break(session *s);

bool session_is_silent(const session *s, int64_t now_ms);
