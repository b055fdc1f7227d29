/* Launchers of every kernel but attention's. Each queues its work on a stream of the current device, and
 * leaves a failure for cudaGetLastError. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/backend.h"

/* rows.cu */
void cuda_norm(const norm_op *op, cudaStream_t stream);
void cuda_add_bias(const bias_op *op, cudaStream_t stream);
void cuda_swiglu(const swiglu_op *op, cudaStream_t stream);
void cuda_copy_rows(const copy_rows_op *op, cudaStream_t stream);
void cuda_ring_write(const ring_write_op *op, cudaStream_t stream);
void cuda_gate(const gate_op *op, cudaStream_t stream);
void cuda_sum_parts(const sum_parts_op *op, cudaStream_t stream);

/* recurrence.cu */
void cuda_recurrence(const recurrence_op *op, cudaStream_t stream);

/* kv.cu */
void cuda_rope_angles(const rope_angles_op *op, cudaStream_t stream);
void cuda_kv_write(const kv_write_op *op, cudaStream_t stream);

/* product.cu */
enum { MIN_TILE_ROWS = 16, TALL_TILE_ROWS = 128 };

/* Entries [first, first + n_rows) of a list of rows, which all meet one matrix. */
typedef struct {
    int32_t matrix, first, n_rows;
} row_tile;

/* A product in which each row meets a matrix of its own choice. Output row r reads input row
 * r / outputs_per_input. */
typedef struct {
    const row_tile *tiles;   /* [n_tiles]; those not needed are empty */
    const int32_t *rows;     /* the list of output rows */
    const int32_t *matrices; /* [n_tiles]; in the place of those two, makes each output row a tile */
    int n_tiles, tile_rows, outputs_per_input;
    bool just_listed; /* by the kernel before this one, so weights cannot be loaded early */
    int first_matrix; /* `matrices` count from here; a row whose matrix is not held is left unwritten */
} row_groups;

/* The height of tile that suits matrices which each meet about this many rows. */
int cuda_tile_rows(int rows_per_matrix);

/* Of us and cuBLASLt, for a single matrix. */
bool cuda_product_is_fastest(const matmul_op *op);
void cuda_product(const matmul_op *op, cudaStream_t stream);
void cuda_grouped_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream);

/* product_wide.cu, which gives the same bits */
bool cuda_wide_product_takes(const matmul_op *op, const row_groups *groups);
void cuda_wide_product(const matmul_op *op, const row_groups *groups, cudaStream_t stream);

/* compress.cu */
void cuda_compress(const compress_op *op, cudaStream_t stream);

/* streams.cu */
enum { MAX_CUDA_STREAM_WIDTH = 8192 };
size_t cuda_streams_scratch_bytes(int n_rows, int width);
void cuda_join_streams(const join_streams_op *op, float *scratch, cudaStream_t stream);

/* select.cu */
void cuda_select_rows(const select_rows_op *op, cudaStream_t stream);

/* route.cu. `logits` is scratch memory, [n_rows, n_experts]. */
void cuda_moe_route(const moe_route_op *op, float *logits, cudaStream_t stream);

/* experts.cu. A "pick" is one choice of one row: row * n_chosen + choice. */
typedef struct {
    row_tile *tiles; /* [cuda_expert_tiles(n_picks, n_experts, MIN_TILE_ROWS)] */
    int32_t *picks;  /* [n_picks], sorted by expert */
    bf16 *hidden;    /* [n_picks, expert width] */
    bf16 *results;   /* [n_picks, width] */
    int n_experts;   /* that picks are spread over, those held elsewhere included */
} expert_scratch;

/* The most tiles that any routing can need. */
int cuda_expert_tiles(int n_picks, int n_experts, int tile_rows);
void cuda_moe_experts(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream);

/* sample.cu */
enum { MAX_CUDA_VOCAB = 384 * 1024 };
void cuda_sample(const sample_op *op, cudaStream_t stream);
void cuda_draft_accept(const draft_accept_op *op, cudaStream_t stream);

/* weights.cu. Here the source and scales of `rows` are aligned device memory. */
size_t cuda_matrix_bytes(const matrix *m);
void cuda_matrix_store(const matrix *m, const matrix_rows *rows, cudaStream_t stream);
void cuda_matrix_randomize(const matrix *m, uint64_t seed, float bound, cudaStream_t stream);

/* Writes a single coded matrix in BF16, as products see it. */
void cuda_matrix_decode(const matrix *m, bf16 *out, cudaStream_t stream);

/* probe.cu: a product whose bits show the order of its sums. Its input repeats every PROBE_ROWS rows. */
enum { PROBE_ROWS = 61 };
void cuda_probe_fill(const matmul_op *op, cudaStream_t stream);

/* Sets *differs unless the output repeats `expected`, [PROBE_ROWS, n_out]. */
void cuda_probe_compare(const matmul_op *op, const void *expected, int *differs, cudaStream_t stream);

/* pages.cu. Checksums are added to *sum, which is device memory. */
void cuda_pages_gather(const page_copy_op *op, uint64_t *sum, cudaStream_t stream);
void cuda_pages_scatter(const page_copy_op *op, cudaStream_t stream);
void cuda_checksum(const void *data, size_t bytes, uint64_t *sum, cudaStream_t stream);

/* Loading a kernel at its first launch may wait for all queued work. This loads those above at once. */
void cuda_pages_preload(void);

#ifdef __cplusplus
}
#endif
