#include "decode/pacing.h"

#include "decode/prompt_scoring.h"
#include "decode/reply.h"
#include "engine/step_images.h"
#include "schedule/chunking.h"

enum {
    LEAST_CHUNK_DIVISOR = 16, /* smaller shares of a whole chunk would spend their time on fixed costs */
    TILE_ROWS = 128,          /* a product takes as long for part of a tile as for all of it */
    BASE_DEPTH = 4096,        /* a row is taken to cost at least as much as attending to this many keys */
    REPLAY_GROUP_ROWS = 4,
    REPLAY_STALLS = 2, /* the limits that a step with replays may take, since their own streams stand still */
    PADDED_SHARE_DIVISOR = 4,
};

static const double HEADROOM = 0.9; /* for noise, and the host's work between steps */

static bool has_streams(const step *s)
{
    for (size_t i = 0; i < s->groups.count; i++)
        if (((const reply *)s->groups.items[i].seq)->streamed)
            return true;
    return false;
}

static int least_rows(const step_limits *limits)
{
    return CEIL_DIV(limits->max_prompt_tokens, LEAST_CHUNK_DIVISOR);
}

static int count_tokens(const step_chunk_vec *chunks)
{
    int n_tokens = 0;
    for (size_t i = 0; i < chunks->count; i++)
        n_tokens += chunks->items[i].n_tokens;
    return n_tokens;
}

static int count_rows(const step *s)
{
    return ((int)s->groups.count + step_replay_groups(s)) * step_group_rows(s) + count_tokens(&s->chunks);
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

/* As if all lay as deep as the deepest sequence that waits. */
static int rows_that_fit(const pace *paces, const step_limits *limits, const sequence_vec *waiting,
                         step_room room)
{
    int deepest = 0, least = least_rows(limits), tile_rows = MIN(TILE_ROWS, CEIL_DIV(least, 2));
    for (size_t i = 0; i < waiting->count; i++)
        deepest = MAX(deepest, waiting->items[i]->n_computed);
    double n_rows = MIN(room.n_free, room.max_ms / expect_row_ms(paces, deepest));
    n_rows = MAX(least, room.max_ms / expect_row_ms(paces, deepest + n_rows / 2) - room.n_taken);
    return n_rows >= room.n_free ? room.n_free : (int)n_rows - (room.n_taken + (int)n_rows) % tile_rows;
}

/* Taller groups read the keys less often, but pad the groups that draw. */
static int choose_replay_rows(const step_limits *limits, const step *s)
{
    int n_rows = REPLAY_GROUP_ROWS;
    while (n_rows > 1 &&
           n_rows * ((int)s->groups.count + 1) > step_max_decode_rows(limits) / PADDED_SHARE_DIVISOR)
        n_rows /= 2;
    return MAX(n_rows, step_drawing_rows(s));
}

/* Each reply is finished before the next begins, which gives the shortest mean pause. */
static void plan_replays(step *s, const sequence_vec *replaying, int n_groups)
{
    for (size_t i = 0; i < replaying->count && n_groups > 0; i++) {
        sequence *seq = replaying->items[i];
        int n_tokens = MIN(reply_tokens_to_replay((reply *)seq), n_groups * s->replay_rows);
        vec_push(&s->replays,
                 (step_chunk){.seq = seq, .first_position = seq->n_computed, .n_tokens = n_tokens});
        n_groups -= CEIL_DIV(n_tokens, s->replay_rows);
    }
}

void pacing_plan(pacer *p, role *r, step *s, sequence_vec *prompts, const sequence_vec *replaying)
{
    const role_setup *setup = &r->setup;
    const step_limits *limits = &setup->limits;
    r->has_streams = has_streams(s);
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
        chunks.n_tokens = rows_that_fit(p->prompts, limits, prompts, room);
    if (chunks.whole_pages)
        chunks.n_tokens = MAX(PAGE_TOKENS, chunks.n_tokens - chunks.n_tokens % PAGE_TOKENS);
    chunking_plan(s, prompts, setup->pool, chunks);
    prompt_scoring_plan(s, limits);
    if (!replaying->count)
        return;

    s->replay_rows = choose_replay_rows(limits, s);
    int n_padded = (int)s->groups.count * s->replay_rows;
    room = (step_room){.n_taken = n_padded + count_tokens(&s->chunks),
                       .n_free = step_max_decode_rows(limits) - n_padded,
                       .max_ms = max_ms};
    int n_rows = p->is_pacing ? rows_that_fit(p->replays, limits, replaying, room) : room.n_free;
    plan_replays(s, replaying, MAX(1, n_rows / s->replay_rows));
}

void pacing_observe(pacer *p, const step_limits *limits, const step *s)
{
    bool replays = count_tokens(&s->replays) > count_tokens(&s->chunks);
    const step_chunk_vec *chunks = replays ? &s->replays : &s->chunks;
    int n_tokens = count_tokens(chunks);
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
