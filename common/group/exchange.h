/* Expert parallelism: the owners of a group hold each expert once. Rows are dispatched to their experts, and
 * every result comes back by itself, to be combined where a single device would have done it. So the number
 * of owners changes no bit. Engine thread only.
 *
 * Owners meet before each exchange, and each names the layer that it has reached. The latest of those is run,
 * while owners that are at another, or idle, only lend their experts. They thus fall into step at the first
 * layer, however many passes and rows each has. */
#pragma once

#include "group/ranks.h"

typedef struct exchange exchange;

typedef struct {
    int first, count;
} expert_range;

/* An owner's part of the experts that its group shares out. It may be empty. */
static inline expert_range exchange_part(expert_range all, int owner, int n_owners)
{
    int first = owner * all.count / n_owners, end = (owner + 1) * all.count / n_owners;
    return (expert_range){.first = all.first + first, .count = end - first};
}

/* The same in every owner. */
typedef struct {
    int n_owners;
    int max_rows, n_chosen, width;
} exchange_shape;

/* The most rows that an owner's experts are given at once, each for one expert. More go in several rounds. */
int exchange_max_guests(const exchange_shape *shape);

size_t exchange_device_bytes(const exchange_shape *shape);

/* `owners` are attached to `b`. */
exchange *exchange_open(ranks *owners, backend *b, const exchange_shape *shape, error *err);
void exchange_close(exchange *x);

/* In the order in which a step runs them; returns the layer's number. `held` has this owner's part of `all`.
 */
int exchange_add_layer(exchange *x, const moe_experts_op *held, expert_range all);

/* The two halves of moe_experts, between which the caller may queue the shared expert. The first waits for
 * the device, to learn which experts the rows chose. Neither can be recorded in a graph. */
void exchange_sort(exchange *x, int layer, int n_rows);
void exchange_run(exchange *x);

/* Takes part in one meeting without rows. An owner must do so when a socket of RANK_STEPS is readable, and
 * once when it begins to wish to leave. True when all wish to: there are then no more meetings. */
bool exchange_serve(exchange *x, bool wishes_to_leave);

/* Those below accept NULL. */

/* Meetings also tell whether an owner has streamed replies, which the others' long steps would stall. */
void exchange_tell_streams(exchange *x, bool has_streams);
bool exchange_is_beside_streams(const exchange *x);

/* In all, for slower owners to come to a meeting or for their passes to end. */
int64_t exchange_waited_us(const exchange *x);
