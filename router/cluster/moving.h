/* Moves replies, with their KV, from draining decode workers to peers of the same layout and numeric class.
 *
 * A reply goes on where it is while the peer reserves pages, and stays there if that fails. Then the peer's
 * attempt replaces the old one, with the draining worker as its prefill worker, and breaks as any other does.
 * State cannot be taken back to an earlier token, so a reply that has some is paused before the peer is
 * asked.
 */
#pragma once

#include "router/cluster/attempt.h"

/* Asks peers to reserve pages for the replies whose turn it is. */
void moving_tick(cluster *c);

void moving_on_paused(cluster *c, const worker *from, uint64_t id);

/* Whether a message is the answer of the peer that was asked. */
bool moving_awaits(const generation *g, const worker *from, uint64_t id);

/* The peer has reserved them. */
void moving_switch(cluster *c, generation *g, uint32_t held_pages);

/* Takes back the question, if a peer has been asked. */
void moving_call_off(cluster *c, generation *g);
