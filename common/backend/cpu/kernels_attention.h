/* Softmax and the weighted sum of values, a tile of keys at a time. Part of kernels_template.h.
 *
 * Values are packed as [panel, key, PANEL_WIDTH]. One load gives a panel's even channels and its odd ones,
 * and the sums keep them apart until `emit`. */
#pragma once

enum { VALUE_PANEL_ITEMS = KEY_TILE * PANEL_WIDTH, SCORE_VECTORS = KEY_TILE / LANES };

/* From the low byte of each word. It makes no subnormal floats, which processors are slow at. */
INLINE words decode_codes(words codes, float scale)
{
    floats as_normal = (floats)(((codes & 0x7f) << 20) + (120 << 23));
    floats size = as_normal - larger(splat(0x1p-6f) - as_normal, splat(0));
    return (words)(size * splat(scale)) | (codes & E4M3_SIGN) << 24;
}

INLINE words decode_pairs(const void *codes, float scale)
{
    halves pairs;
    memcpy(&pairs, codes, sizeof pairs);
    return decode_codes(extend(pairs), scale) >> 16 | (decode_codes(extend(pairs) >> 8, scale) & 0xffff0000);
}

static void decode_group(bf16 *out, const e4m3 *codes, float scale, int n)
{
    for (; n >= PANEL_WIDTH; n -= PANEL_WIDTH, codes += PANEL_WIDTH, out += PANEL_WIDTH)
        store_words(out, decode_pairs(codes, scale));
    if (n > 0) {
        words last = load_first_bytes(codes, n);
        store_first_bytes(out, decode_pairs(&last, scale), n * sizeof *out);
    }
}

static void pack_values(bf16 *packed, const bf16 *values, size_t stride, int n_keys, int v_dim)
{
    for (int key = 0; key < n_keys; key++) {
        const bf16 *from = values + key * stride;
        bf16 *to = packed + key * PANEL_WIDTH;
        int n_left = v_dim;
        for (; n_left >= PANEL_WIDTH; n_left -= PANEL_WIDTH, from += PANEL_WIDTH, to += VALUE_PANEL_ITEMS)
            store_words(to, load_words(from));
        if (n_left > 0)
            store_words(to, load_first_bytes(from, n_left * sizeof *from));
    }
}

/* Turns one query's scores into weights, and brings what it has summed so far to the same scale. */
INLINE void weigh_keys(const tile_update *u, int query, int n_keys)
{
    float *scores = u->scores + query * KEY_TILE;
    running_softmax *softmax = &u->softmax[query];
    floats scaled[SCORE_VECTORS], best = splat(softmax->largest), total = {0};
    UNROLLED
    for (int i = 0; i < SCORE_VECTORS; i++) {
        scaled[i] = keep_first(load(scores + i * LANES, LANES) * splat(u->scale), n_keys - i * LANES);
        best = larger(scaled[i], best);
    }
    float shift = largest_lane(best);
    UNROLLED
    for (int i = 0; i < SCORE_VECTORS; i++) {
        floats weights = exp_nonpositive(scaled[i] - splat(shift));
        store(scores + i * LANES, weights, LANES);
        total += weights;
    }
    if (shift > softmax->largest) {
        floats factor = exp_nonpositive(splat(softmax->largest - shift));
        int width = u->n_panels * PANEL_WIDTH;
        float *sums = u->sums + (size_t)query * width;
        for (int i = 0; i < width; i += LANES)
            store(sums + i, load(sums + i, LANES) * factor, LANES);
        *softmax = (running_softmax){shift, softmax->total * factor[0]};
    }
    softmax->total += sum_of_lanes(total);
}

INLINE void mix_tile(int height, int n_vectors, const tile_update *u, int query, int panel, int key,
                     int end_key)
{
    size_t width = (size_t)u->n_panels * PANEL_WIDTH;
    float *out = u->sums + query * width + panel * PANEL_WIDTH;
    const float *weights = u->scores + query * KEY_TILE + key, *end = weights + (end_key - key);
    const bf16 *values = u->values + panel * VALUE_PANEL_ITEMS + key * PANEL_WIDTH;
    tile_sums sums;
    FOR_EACH_CELL(r, height, v, n_vectors)
    {
        sums[r][v] = load(out + r * width + v * LANES, LANES);
    }
    do {
        add_outer_product(
            height, n_vectors, sums, weights, KEY_TILE * sizeof *weights,
            (tile_columns){(const char *)values, VALUE_PANEL_ITEMS * sizeof *values, 0, {0, 1}});
        values += PANEL_WIDTH;
    } while (++weights != end);
    FOR_EACH_CELL(r, height, v, n_vectors)
    {
        store(out + r * width + v * LANES, sums[r][v], LANES);
    }
}

static __attribute__((noinline)) void mix_values(int height, const tile_update *u, int query, int key,
                                                 int end_key)
{
    for (int panel = 0, n_panels; panel < u->n_panels; panel += n_panels) {
        n_panels = MIN(1 + fits_two_panels(height), u->n_panels - panel);
        WITH_TILE_SHAPE(mix_tile, height, n_panels, u, query, panel, key, end_key)
    }
}

static void attend(const tile_update *u)
{
    for (int query = 0; query < u->n_queries; query++) {
        if (u->n_keys[query] == KEY_TILE)
            weigh_keys(u, query, KEY_TILE);
        else
            weigh_keys(u, query, u->n_keys[query]);
    }
    for (int first = 0, height; first < u->n_queries; first += height) {
        height = next_tile_height(u->n_queries - first);
        /* A later key is left out, not weighted by zero, because its value may be NaN. */
        int n_common = u->n_keys[first];
        mix_values(height, u, first, 0, n_common);
        for (int query = first + 1; query < first + height; query++)
            if (u->n_keys[query] > n_common)
                mix_values(1, u, query, n_common, u->n_keys[query]);
    }
}

static void emit(bf16 *out, const float *sums, float factor, int v_dim)
{
    for (int i = 0; i < v_dim; i += PANEL_WIDTH) {
        words even = round_to_bf16(load(sums + i, LANES) * splat(factor));
        words odd = round_to_bf16(load(sums + i + LANES, LANES) * splat(factor));
        if (v_dim - i >= PANEL_WIDTH)
            store_words(out + i, even | odd << 16);
        else
            store_first_bytes(out + i, even | odd << 16, (v_dim - i) * sizeof *out);
    }
}
