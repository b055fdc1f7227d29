#include "worker/session.h"

#include "rpc/rpc.h"

static bool end(session *s)
{
    if (!s->id)
        return false;
    s->ended[s->n_ended++ % SESSIONS_REMEMBERED] = s->id;
    s->id = 0;
    return true;
}

/* A connection that the router closed during a partition may still deliver, long after its successor. */
static bool has_ended(const session *s, uint64_t id)
{
    for (int i = 0; i < SESSIONS_REMEMBERED; i++)
        if (s->ended[i] == id)
            return true;
    return false;
}

session_verdict session_hear(session *s, uint64_t id, int64_t now_ms)
{
    if (has_ended(s, id))
        return SESSION_STALE;
    bool replaced = id != s->id && end(s);
    s->id = id;
    s->heard_ms = now_ms;
    return replaced ? SESSION_REPLACED : SESSION_GOES_ON;
}

bool session_break(session *s)
{
    s->epoch++;
    return end(s);
}

bool session_is_silent(const session *s, int64_t now_ms)
{
    return s->id && now_ms - s->heard_ms > RPC_SILENCE_MS;
}
