/* The kernels of gated linear attention. Part of kernels_template.h. */
#pragma once

enum { STRIP_VECTORS = 4 };

static void add_products(float *sums, const float *weights, const bf16 *in, int n)
{
    for (int i = 0; i < n; i += LANES)
        store(sums + i,
              multiply_add(load(weights + i, n - i), load_bf16(in + i, n - i), load(sums + i, n - i)), n - i);
}

static void silu(float *items, int n)
{
    for (int i = 0; i < n; i += LANES)
        store(items + i, silu_of(load(items + i, n - i)), n - i);
}

/* Columns are independent, so a strip of them stays in the first cache between its two passes. */
INLINE void correct_strip(const matrix_correction *c, int first, int n_vectors, int n_lanes)
{
    floats sums[STRIP_VECTORS] = {0}, changes[STRIP_VECTORS], kept = splat(c->kept);
    float *strip = c->matrix + first;
    for (int key = 0; key < c->n_keys; key++) {
        UNROLLED
        for (int v = 0; v < n_vectors; v++)
            sums[v] = multiply_add(load(strip + key * c->n_values + v * LANES, n_lanes), splat(c->key[key]),
                                   sums[v]);
    }
    UNROLLED
    for (int v = 0; v < n_vectors; v++) {
        changes[v] = splat(c->strength) * (load(c->value + first + v * LANES, n_lanes) - kept * sums[v]);
        sums[v] = splat(0);
    }
    for (int key = 0; key < c->n_keys; key++, strip += c->n_values) {
        floats k = splat(c->key[key]), q = splat(c->query[key]);
        UNROLLED
        for (int v = 0; v < n_vectors; v++) {
            floats items = multiply_add(k, changes[v], load(strip + v * LANES, n_lanes) * kept);
            store(strip + v * LANES, items, n_lanes);
            sums[v] = multiply_add(items, q, sums[v]);
        }
    }
    UNROLLED
    for (int v = 0; v < n_vectors; v++)
        store(c->value + first + v * LANES, sums[v], n_lanes);
}

static void correct_matrix(const matrix_correction *correction)
{
    matrix_correction c = *correction; /* which no store can alias */
    int first = 0;
    for (; first + STRIP_VECTORS * LANES <= c.n_values; first += STRIP_VECTORS * LANES)
        correct_strip(&c, first, STRIP_VECTORS, LANES);
    for (; first < c.n_values; first += LANES)
        correct_strip(&c, first, 1, c.n_values - first);
}
