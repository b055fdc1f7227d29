/* What the tiers ask of whoever has the bytes, as plain data that may go to other ranks. */
#pragma once

#include "base/sha256.h"

typedef enum {
    ORDER_GROW,  /* host memory, to `slot` slots in all */
    ORDER_SAVE,  /* `page` of the pool, to `slot` of host memory */
    ORDER_LOAD,  /* the other way */
    ORDER_WRITE, /* `slot`, to the disk under `key` */
    ORDER_READ,  /* the other way */
    ORDER_TOUCH, /* `key` on the disk was used just now */
    ORDER_ERASE, /* `key` from the disk */
    ORDER_CLEAR, /* the disk */
} order_kind;

/* Each lane carries out its orders one after another, and never waits for another lane. A lane checks what
 * it has read, so a fast disk needs many. */
enum { N_READ_LANES = 8 };
typedef enum {
    LANE_GROW,
    LANE_SAVE,
    LANE_LOAD,
    LANE_WRITE, /* and all else that changes the disk */
    LANE_READ,
    N_LANES = LANE_READ + N_READ_LANES,
} tier_lane;

typedef struct {
    digest key;
    int32_t slot, page;
} order_item;

enum { MAX_ORDER_ITEMS = 32 };

typedef struct {
    order_kind kind;
    int n_items;
    order_item items[MAX_ORDER_ITEMS];
} tier_order;

/* Of a lane's oldest order. */
typedef struct {
    tier_lane lane;
    int n_done; /* leading items; the others have failed */
    double busy_ms;
} order_result;
