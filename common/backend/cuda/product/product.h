/* Our own matrix products, and the weights that they read.
 *
 * With BF16 weights, an output is one chain of tensor-core steps, 16 columns at a time from the first. So it
 * is with four-bit weights that meet BF16 activations, but for a fixed split (blocks_in_part). With other
 * coded ones, each block of 128 columns is such a chain, and the blocks' sums are scaled and added in order.
 * So neither the kernel nor the tile changes a bit. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/ops.h"

enum {
    MIN_TILE_ROWS = 16,
    FEW_ROWS = 4, /* Products of so few neither read nor write codes. */
};

/* Slots [first, first + n_rows), which all meet one matrix. */
typedef struct {
    int32_t matrix, first, n_rows;
} row_tile;

/* A grouped product, in which each slot meets a matrix of its own choice. It reads row
 * in_rows[slot] / slots_per_input and writes row out_rows[slot]. A NULL list stands for the slot itself. */
typedef struct {
    const row_tile *tiles;   /* [n_tiles]; those not needed are empty, and come last */
    const int32_t *matrices; /* [n_tiles]; in their place, makes each slot a tile */
    const int32_t *in_rows, *out_rows;
    int n_tiles, tile_rows, slots_per_input;
    int mean_rows;       /* that a matrix is likely to meet */
    bool just_listed;    /* perhaps by the kernel before this one, so weights cannot be loaded early */
    int first_matrix;    /* `matrices` count from here; a slot whose matrix is not held is left unwritten */
    const float *biases; /* [matrices, n_out] or NULL */
    int32_t *n_claimed;  /* with `tiles`: a zero, by which blocks may count off the tiles */
} row_groups;

/* product.cu */

/* Whether products with coded weights take their inputs in FP8. */
bool cuda_products_code_rows(void);

/* The height of tile that suits experts with these first matrices. */
int cuda_tile_rows(const matrix *gated, int n_slots, int n_matrices);

/* Of us and cuBLASLt, for a single matrix. */
bool cuda_product_is_fastest(const matmul_op *op);

/* `groups` may be NULL. `room` is for the input's codes, if the operation brings none. Returns whether it
 * wrote `coded_activated`, which it then does in the place of `activated`. */
bool cuda_product(const matmul_op *op, const row_groups *groups, const coded_rows *room, cudaStream_t stream);

/* quantize.cu */

/* Room for the inputs of products of up to that size, in place of what `room` has if that is less. False when
 * memory is short. cudaFree of its `codes` releases it. */
bool cuda_coded_rows_grow(coded_rows *room, int n_rows, int n_matrices, int n_in);

/* Codes `n_parts` runs of `width` channels, `step` apart in each row. Each begins a block of its own. */
typedef struct {
    const bf16 *in;
    coded_rows out;
    int n_rows, in_stride, width, n_parts, step;
} quantize_op;

void cuda_quantize(const quantize_op *op, cudaStream_t stream);

/* weights.cu. Here the source and scales of `rows` are aligned device memory. */
size_t cuda_matrix_bytes(const matrix *m);
void cuda_matrix_store(const matrix *m, const matrix_rows *rows, cudaStream_t stream);
void cuda_matrix_randomize(const matrix *m, uint64_t seed, float bound, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
