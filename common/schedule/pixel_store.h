/* The pixels of the images that a worker is about to compute. It asks routers for them, keeps one copy
 * however many prompts show an image, and frees it once none of them has tokens of it left. Scheduler thread
 * only. */
#pragma once

#include "baton.pb-c.h"
#include "schedule/roster.h"

typedef struct {
    size_t token_bytes;
    /* At this many, further prompts wait their turn. So it holds less than this and one prompt's images. */
    int64_t enough_tokens;
    void *links;
    void (*send)(void *links, uint32_t link, Wire__ToRouter *message);
} pixel_source;

/* A zeroed one is empty. */
typedef struct {
    VEC(struct held_image) images;
} pixel_store;

void pixel_store_free(pixel_store *store);

/* `prompts` are all that have pages and tokens to compute, by rank. Leaves those whose images are here, and
 * lends them the pixels until the next call. */
void pixel_store_gather(pixel_store *store, const pixel_source *source, sequence_vec *prompts);

/* Ignores a piece that was not asked for, adds nothing or leaves a gap. */
void pixel_store_receive(pixel_store *store, const Wire__Pixels *piece);
