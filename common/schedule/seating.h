/* Gives a worker's batch slots and pages to the sequences that wait, in order of rank. One whose tenant has
 * less than its share takes them from the lowest-ranked sequences of tenants that have more. */
#pragma once

#include "schedule/role.h"

typedef enum {
    SEAT_WANTED,
    SEAT_COMPUTING, /* can be displaced, and keeps the worker stepping */
    SEAT_IDLE,      /* can be displaced */
    SEAT_KEPT,
    SEAT_FREEING, /* once its transfer lets go */
} seat_state;

/* What differs between the roles. */
typedef struct {
    int n_slots;
    int n_spare_pages; /* to leave for each seated sequence */
    seat_state (*state_of)(const sequence *seq);
    bool (*try_seat)(role *r, sequence *seq, int n_spare_pages);
    /* True if its seat is free at once. It may leave the roster. */
    bool (*displace)(role *r, sequence *seq);
} seating_rules;

void seating_admit(role *r, const seating_rules *rules, int64_t now_ms);

/* Displaces a sequence that has a transfer: its router places it again. Returns false, as `displace` must. */
bool seating_send_back(role *r, sequence *seq);
