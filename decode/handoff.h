/* A reply's KV on its way between workers: in from a prefill worker or a draining peer, and out to a peer. */
#pragma once

#include "decode/reply.h"
#include "schedule/role.h"

/* Offers the transfer those of an admitted reply's pages that the cache did not fill. */
void handoff_expect(const role *r, reply *admitted);

/* After that transfer has ended. The reply is ready for its next step, unless this fails. */
bool handoff_take(const role *r, reply *received, const transfer_event *event, error *err);

/* Stops a reply where it is, and tells its router. False if its KV is not all here. */
bool handoff_pause(const role *r, reply *leaving);

/* Gives a reply its next id, and starts to send it. Fails if its KV is not here. */
bool handoff_move_out(role *r, reply *leaving, const Wire__Move *move, error *err);
