#include "model/cache_plan.h"

#include <string.h>

#include "base/error.h"
#include "base/macros.h"

enum { MIN_PACKED_BYTES = 1 << 14 }; /* so that the state's slots fit even if few layers pack rows */

/* A sequence's own pages cannot be empty. Where all layers slide, one of so many keeps all its rows there. */
enum { LAYERS_PER_KEPT_LAYER = 32 };

static bool splits_are_equal(const row_split *a, const row_split *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* Gives a row for each token to the widest layer, or to as many of the narrowest as come nearest to it. */
static void choose_pieces(cache_plan *plan, const layer_cache *layers, int n_layers, int n_ranks)
{
    int least = 0, most = 0;
    bool are_alike = true, are_latents = true /* which every rank keeps whole */;
    for (const layer_cache *layer = layers; layer < layers + n_layers; layer++) {
        if (!layer->row_bytes)
            continue;
        are_alike &= !most || (layer->row_bytes == most && splits_are_equal(&layer->split, &plan->split));
        least = least ? MIN(least, layer->row_bytes) : layer->row_bytes;
        most = MAX(most, layer->row_bytes);
        plan->split = layer->split;
        are_latents &= !layer->split.n_shards && !layer->window;
    }
    int n_widest = 0, n_narrower = 0;
    for (const layer_cache *layer = layers; layer < layers + n_layers; layer++)
        *(layer->row_bytes == most ? &n_widest : &n_narrower) += 1;
    int row_bytes = least ? MAX(most, (most + least / 2) / least * least) : 0;
    if (!are_alike && are_latents) /* Each of the widest then has its share of the others beside it. */
        row_bytes = most + (n_narrower + n_widest / 2) / n_widest * least;
    plan->piece_bytes = PAGE_TOKENS * row_bytes;
    if (!are_alike && !are_latents) /* Other numbers of ranks would pack them otherwise. */
        plan->split = (row_split){.n_shards = n_ranks};
}

/* Returns the next place for rows of `row_bytes`, and moves `next` past it. Its layer counts through tables.
 */
static cache_place take_place(const cache_plan *plan, cache_place *next, int row_bytes)
{
    if (next->at + row_bytes > plan->piece_bytes / PAGE_TOKENS)
        *next = (cache_place){.layer = next->layer + 1};
    cache_place place = *next;
    next->at += row_bytes;
    return place;
}

static int count_kept_sliding_layers(const layer_cache *layers, int n_layers)
{
    for (const layer_cache *layer = layers; layer < layers + n_layers; layer++)
        if (layer->row_bytes && !layer->window)
            return 0;
    return CEIL_DIV(n_layers, LAYERS_PER_KEPT_LAYER);
}

/* The layers that keep all their rows decide a page's size, and the sliding ones fill further pages. */
static void place_layers(cache_plan *plan, const layer_cache *layers, int n_layers, cache_place *places)
{
    int n_kept = count_kept_sliding_layers(layers, n_layers);
    cache_place next_whole = {0}, next_sliding = {0};
    for (int i = 0; i < n_layers; i++)
        if (layers[i].row_bytes && (!layers[i].window || i < n_kept))
            places[i] = take_place(plan, &next_whole, layers[i].row_bytes);
    plan->n_layers = next_whole.layer + 1;
    for (int i = n_kept; i < n_layers; i++) {
        if (!layers[i].window)
            continue;
        cache_place place = take_place(plan, &next_sliding, layers[i].row_bytes);
        places[i] = (cache_place){
            .table = 1 + place.layer / plan->n_layers, .layer = place.layer % plan->n_layers, .at = place.at};
        plan->sliding = (sliding_rule){.n_parts = places[i].table,
                                       .reach = MAX(plan->sliding.reach, sliding_reach(layers[i].window))};
    }
}

/* Lists the layers that slide, or the others. False unless they have the same heads. */
static bool add_layer_set(layer_split *split, bool slides, const layer_cache *layers, int n_layers,
                          const cache_place *places)
{
    layer_set *set = slides ? &split->sliding : &split->full;
    set->first_place = split->full.n_layers + split->sliding.n_layers;
    for (int i = 0; i < n_layers; i++) {
        if ((places[i].table > 0) != slides)
            continue;
        if (!layers[i].split.n_heads || (set->n_layers && !splits_are_equal(&set->rows, &layers[i].split)))
            return false;
        set->rows = layers[i].split;
        split->places[set->first_place + set->n_layers++] = places[i];
    }
    return true;
}

static layer_split split_layers(const cache_plan *plan, const layer_cache *layers, int n_layers,
                                const cache_place *places)
{
    layer_split split = {.n_parts = plan->sliding.n_parts};
    bool goes_by_layer = split.n_parts && !plan->split.own.n_runs && n_layers <= MAX_SPLIT_LAYERS &&
                         add_layer_set(&split, false, layers, n_layers, places) &&
                         add_layer_set(&split, true, layers, n_layers, places);
    return goes_by_layer ? split : (layer_split){0};
}

/* A family's layers may keep rows of their own, or packed rows, but not both. */
cache_plan cache_plan_make(const layer_cache *layers, int n_layers, int n_ranks, cache_place *places)
{
    cache_plan plan = {0};
    int packed_bytes = 0;
    for (int i = 0; i < n_layers; i++) {
        packed_bytes += layers[i].packed_bytes;
        places[i] = (cache_place){0};
    }
    choose_pieces(&plan, layers, n_layers, n_ranks);
    if (!plan.piece_bytes)
        return (cache_plan){.n_layers = 1, .piece_bytes = MAX(packed_bytes, MIN_PACKED_BYTES)};
    CHECK(!packed_bytes);
    place_layers(&plan, layers, n_layers, places);
    plan.layers = split_layers(&plan, layers, n_layers, places);
    return plan;
}

int cache_plan_add_layers(cache_plan *plan, int count, const layer_cache *rows, int n_ranks)
{
    if (PAGE_TOKENS * rows->row_bytes != plan->piece_bytes || !splits_are_equal(&rows->split, &plan->split)) {
        plan->split = (row_split){.n_shards = n_ranks};
        plan->layers = (layer_split){0};
    }
    plan->n_layers += count;
    return plan->n_layers - count;
}

state_slots cache_plan_take_state(cache_plan *plan, int count, int slot_bytes)
{
    size_t piece_bytes = plan->piece_bytes, in_piece = piece_bytes / slot_bytes;
    CHECK(in_piece > 0);
    size_t first = plan->state_bytes / piece_bytes * in_piece +
                   MIN(in_piece, CEIL_DIV(plan->state_bytes % piece_bytes, slot_bytes));
    plan->state_bytes = (first + count) / in_piece * piece_bytes + (first + count) % in_piece * slot_bytes;
    return (state_slots){slot_bytes, (int)first};
}

size_t cache_plan_page_bytes(const cache_plan *plan)
{
    return (size_t)plan->n_layers * plan->piece_bytes;
}

int cache_plan_state_pages(const cache_plan *plan)
{
    return (int)CEIL_DIV(plan->state_bytes, cache_plan_page_bytes(plan));
}

page_store cache_plan_store(const cache_plan *plan)
{
    return (page_store){.n_layers = plan->n_layers, .layer_page_bytes = plan->piece_bytes};
}
