#include "decode/pacing.h"

#include "decode/prompt_scoring.h"
#include "decode/reply.h"
#include "engine/step_images.h"
#include "schedule/chunking.h"
#include "schedule/sliding.h"

enum {
    LEAST_CHUNK_DIVISOR = 16, /* smaller shares of a whole chunk would spend their time on fixed costs */
    TILE_ROWS = 128,          /* a product takes as long for part of a tile as for all of it */
    BASE_DEPTH = 4096,        /* a row is taken to cost at least as much as attending to this many keys */
    REPLAY_STALLS = 2, /* the limits that a step with replays may take, since their own streams stand still */
};

static const double HEADROOM = 0.9; /* for noise, and the host's work between steps */

static bool has_streams(const role *r, const step *s)
{
    for (size_t i = 0; i < s->groups.count; i++)
        if (reply_find(&r->requests, s->groups.items[i].seq.id)->streamed)
            return true;
    return false;
}

static int least_rows(const step_limits *limits)
{
    return CEIL_DIV(limits->max_prompt_tokens, LEAST_CHUNK_DIVISOR);
}

static int count_rows(const step *s)
{
    return step_decode_rows(s) + step_count_tokens(&s->chunks);
}

static int depth_index(double depth)
{
    return MIN(ilogb(depth / BASE_DEPTH), N_PACE_DEPTHS - 1);
}

/* From the nearest measured depth, above which the time grows at most in proportion. */
static double expect_row_ms(const pace *paces, double position)
{
    double depth = BASE_DEPTH + position;
    int own = depth_index(depth), nearest = own;
    for (int i = 0; i < N_PACE_DEPTHS; i++)
        if (paces[i].row_ms > 0 && (paces[nearest].row_ms == 0 || abs(i - own) < abs(nearest - own)))
            nearest = i;
    return paces[nearest].row_ms > 0 ? paces[nearest].row_ms * MAX(1, depth / paces[nearest].depth)
                                     : INFINITY;
}

/* A step's room for more rows. */
typedef struct {
    int n_taken, n_free;
    double max_ms;
} step_room;

static int deepest_of(const sequence_vec *waiting)
{
    int deepest = 0;
    for (size_t i = 0; i < waiting->count; i++)
        deepest = MAX(deepest, waiting->items[i]->n_computed);
    return deepest;
}

/* The rows that take as long as expanding their prefix does. Fewer would hardly shorten the step. */
static int rows_to_match_prefix(const step_limits *limits, const sequence_vec *prompts)
{
    double deepest = deepest_of(prompts);
    return (int)(limits->prefix_rows * deepest / (deepest + BASE_DEPTH));
}

/* As if all lay as deep as the deepest sequence that waits. */
static int rows_that_fit(const pace *paces, const step_limits *limits, const sequence_vec *waiting,
                         step_room room)
{
    int deepest = deepest_of(waiting), least = least_rows(limits),
        tile_rows = MIN(TILE_ROWS, CEIL_DIV(least, 2));
    double n_rows = MIN(room.n_free, room.max_ms / expect_row_ms(paces, deepest));
    n_rows = MAX(least, room.max_ms / expect_row_ms(paces, deepest + n_rows / 2) - room.n_taken);
    return n_rows >= room.n_free ? room.n_free : (int)n_rows - (room.n_taken + (int)n_rows) % tile_rows;
}

/* Each reply is finished before the next begins, which gives the shortest mean pause. */
static void plan_replays(step *s, const sequence_vec *replaying, page_pool *pool, int n_rows)
{
    for (size_t i = 0; i < replaying->count && n_rows > 0; i++) {
        sequence *seq = replaying->items[i];
        int n_tokens = sliding_make_room(seq, pool, MIN(reply_tokens_to_replay((reply *)seq), n_rows));
        vec_push(&s->replays,
                 (step_chunk){.seq.id = seq->id, .first_position = seq->n_computed, .n_tokens = n_tokens});
        n_rows -= n_tokens;
    }
}

void pacing_plan(pacer *p, role *r, step *s, sequence_vec *prompts, const sequence_vec *replaying)
{
    const role_setup *setup = &r->setup;
    const step_limits *limits = &setup->limits;
    r->has_streams = has_streams(r, s);
    p->is_pacing = (prompts->count || replaying->count) && setup->max_stall_ms &&
                   (r->has_streams || r->is_beside_streams);
    int limit_ms = setup->max_stall_ms * (replaying->count ? REPLAY_STALLS : 1);
    /* Streams that are slow by themselves still leave half of the time to the rest. */
    double max_ms = p->is_pacing ? MAX(HEADROOM * limit_ms, 2 * step_timing_expect_ms(setup->timing, s)) : 0;

    chunk_room chunks = chunk_room_of(limits);
    chunks.weighs_depth = s->groups.count && !p->is_pacing;
    step_room room = {.n_taken = count_rows(s),
                      .n_free = chunks.n_tokens,
                      .max_ms = replaying->count ? max_ms / 2 : max_ms};
    if (p->is_pacing)
        chunks.n_tokens = MAX(rows_that_fit(p->prompts, limits, prompts, room),
                              MIN(rows_to_match_prefix(limits, prompts), room.n_free));
    if (chunks.whole_pages)
        chunks.n_tokens = MAX(PAGE_TOKENS, chunks.n_tokens - chunks.n_tokens % PAGE_TOKENS);
    chunking_plan(s, prompts, setup->pool, chunks);
    prompt_scoring_plan(s, &r->requests, limits);
    if (!replaying->count)
        return;

    room = (step_room){.n_taken = count_rows(s),
                       .n_free = step_max_decode_rows(limits) - step_decode_rows(s),
                       .max_ms = max_ms};
    int n_rows = p->is_pacing ? rows_that_fit(p->replays, limits, replaying, room) : room.n_free;
    plan_replays(s, replaying, setup->pool, MAX(1, n_rows));
}

void pacing_observe(pacer *p, const step_limits *limits, const step *s)
{
    bool replays = step_count_tokens(&s->replays) > step_count_tokens(&s->chunks);
    const step_chunk_vec *chunks = replays ? &s->replays : &s->chunks;
    int n_tokens = step_count_tokens(chunks);
    /* A step with little in it, or with an image to encode, says nothing about a full one. */
    if (!p->is_pacing || 2 * n_tokens < least_rows(limits) || step_images_count_whole(s))
        return;
    double depth = BASE_DEPTH;
    for (size_t i = 0; i < chunks->count; i++)
        depth += (chunks->items[i].first_position + chunks->items[i].n_tokens / 2.0) *
                 chunks->items[i].n_tokens / n_tokens;
    (replays ? p->replays : p->prompts)[depth_index(depth)] =
        (pace){.depth = depth, .row_ms = s->elapsed_ms / count_rows(s)};
}
