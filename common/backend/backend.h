/* A device that computes: a table of operations, which CPU and CUDA each fill in.
 *
 * One thread, the one that opened it, makes all calls but those marked "any thread". Work is queued in
 * order and may run later. A failure in queued work is kept, and `finish` reports it. */
#pragma once

#include "backend/ops.h"
#include "backend/ops_blocks.h"
#include "backend/ops_recurrence.h"
#include "backend/ops_sample.h"
#include "backend/ops_sandwich.h"
#include "backend/ops_select.h"
#include "backend/ops_streams.h"
#include "backend/ops_window.h"
#include "base/error.h"
#include "base/lull.h"

typedef struct backend backend;
typedef struct backend_event backend_event;
typedef struct backend_graph backend_graph;
typedef struct backend_stream backend_stream;
typedef struct group_ops group_ops;
typedef struct vision_ops vision_ops;

/* The largest operations that will be asked for, so that all scratch memory is taken at start-up. */
typedef struct {
    int max_rows;        /* in any operation */
    int max_decode_rows; /* in decode attention and sampling */
    int max_context, vocab, width;
    int n_heads, n_kv_heads, qk_dim, v_dim;        /* as prefill attention sees them; the last two may be 0 */
    int latent_rank, rope_dim;                     /* 0 without MLA */
    int n_experts, n_chosen_experts, expert_width; /* 0 without MoE */
    int window_dim, max_window_keys;               /* 0 without window attention and its streams */
    bool fp8_kv;
    struct {
        int window, n_kv_heads, head_dim;
    } sliding; /* of the GQA layers that have a window, or zeros; the sizes above are those of the others */
    int n_drafter_heads, drafter_dim; /* of a drafter's own GQA, which only decodes; or zeros */

    int max_guests,
        max_guest_picks; /* only in a group, where moe_guests_op takes the place of moe_experts_op */
} backend_limits;

struct backend {
    char name[96];           /* for people: "cuda:0 (NVIDIA H100)", "cpu (avx2, 8 threads)" */
    char numeric_class[256]; /* equal strings promise equal bits: kernel version, kernel set or GPU, cuBLAS */
    bool is_gpu;
    bool lacks_fp8;  /* a GPU below compute capability 8.9 */
    bool codes_rows; /* Products with coded weights round their inputs to FP8. */

    void (*close)(backend *b);

    /* Once, before any operation from `embed` on. Fails, naming the size, if it has no kernel for it. */
    bool (*prepare)(backend *b, const backend_limits *limits, error *err);

    /* Waits for all queued work. */
    bool (*finish)(backend *b, error *err);

    void (*memory)(backend *b, size_t *free_bytes, size_t *total_bytes);

    /* Zeroed and aligned to 256 bytes; NULL when memory is short. A CPU commits it only when touched. Host
     * memory is pinned, and kernels can reach it. Any thread. Releasing accepts NULL. */
    void *(*alloc)(backend *b, size_t bytes);
    void (*release)(backend *b, void *memory);
    void *(*alloc_host)(backend *b, size_t bytes);
    void (*release_host)(backend *b, void *memory);

    /* Queued. Memory from `alloc_host` must stay as it is until `finish`; other host memory may be reused
     * once `upload` returns. */
    void (*upload)(backend *b, void *device, const void *host, size_t bytes);
    void (*download)(backend *b, void *host, const void *device, size_t bytes);

    /* Sets `data` of a matrix whose other fields are filled in. It starts as zeros. False when memory is
     * short. */
    bool (*matrix_alloc)(backend *b, matrix *m);
    void (*matrix_release)(backend *b, matrix *m);
    void (*matrix_load)(backend *b, matrix *m, const matrix_rows *rows);
    void (*matrix_randomize)(backend *b, matrix *m, uint64_t seed, float bound);

    /* At start-up, after `prepare`, once for each shape of product (`n_rows` is the most it will have; the
     * buffers are real, and may be overwritten). Picks kernels that keep the promise at every row count. */
    bool (*matmul_prepare)(backend *b, const matmul_op *op, error *err);

    void (*embed)(backend *b, const embed_op *op);
    void (*norm)(backend *b, const norm_op *op);
    void (*sandwich)(backend *b, const sandwich_op *op);
    void (*soft_cap)(backend *b, const soft_cap_op *op);
    void (*matmul)(backend *b, const matmul_op *op);
    void (*add_bias)(backend *b, const bias_op *op);
    void (*swiglu)(backend *b, const swiglu_op *op);
    void (*copy_rows)(backend *b, const copy_rows_op *op);
    void (*rope_angles)(backend *b, const rope_angles_op *op);
    void (*kv_write)(backend *b, const kv_write_op *op);
    void (*gqa_prefill)(backend *b, const attention_op *op);
    void (*gqa_decode)(backend *b, const attention_op *op);
    void (*mla_prefill)(backend *b, const attention_op *op);
    void (*mla_decode)(backend *b, const attention_op *op);
    void (*select_rows)(backend *b, const select_rows_op *op);
    void (*ring_write)(backend *b, const ring_write_op *op);
    void (*compress)(backend *b, const compress_op *op);
    void (*sparse_attention)(backend *b, const sparse_attention_op *op);
    void (*join_streams)(backend *b, const join_streams_op *op);
    void (*recurrence)(backend *b, const recurrence_op *op);
    void (*sum_parts)(backend *b, const sum_parts_op *op);
    void (*moe_route)(backend *b, const moe_route_op *op);
    void (*moe_experts)(backend *b, const moe_experts_op *op);
    void (*tally)(backend *b, const tally_op *op);
    void (*moe_combine)(backend *b, const moe_combine_op *op);
    void (*sample)(backend *b, const sample_op *op);
    void (*draft_accept)(backend *b, const draft_accept_op *op);
    void (*tap)(backend *b, const tap_op *op);
    void (*plan_blocks)(backend *b, const plan_blocks_op *op);
    void (*add_logits)(backend *b, const add_logits_op *op);

    const vision_ops *vision; /* ops_vision.h */
    const group_ops *group;   /* ops_group.h */

    /* NULL on a backend without graphs. Between `graph_begin` and `graph_end`, operations are recorded and
     * not run; a replay sees whatever their device buffers then hold. */
    void (*graph_begin)(backend *b);
    backend_graph *(*graph_end)(backend *b, error *err);
    void (*graph_launch)(backend *b, backend_graph *graph);
    void (*graph_release)(backend *b, backend_graph *graph);

    /* For the transfer thread. They run beside queued work, never wait for it, and are done on return.
     * `attach_thread` comes first, and makes the device current on that thread. */
    void (*attach_thread)(backend *b);
    bool (*pages_gather)(backend *b, const page_copy_op *op, uint64_t *checksum, error *err);
    bool (*pages_scatter)(backend *b, const page_copy_op *op, error *err);
    bool (*checksum)(backend *b, const void *staging, size_t bytes, uint64_t *checksum, error *err);

    backend_stream *queue; /* the stream of queued work, which another library may add to */

    /* A CUDA stream for another library's work; NULL on a CPU. Any thread. Closing waits for the work too. */
    backend_stream *(*stream_open)(backend *b, error *err);
    bool (*stream_wait)(backend *b, backend_stream *stream, error *err);
    void (*stream_close)(backend *b, backend_stream *stream);

    lulls launch_lulls; /* between the steps' launches, which the driver holds up while it pins memory */

    /* NULL on a CPU. For an attached thread. `page_dma` queues a copy between a page and pinned memory, where
     * its pieces lie side by side, and takes no multiprocessor from other work. */
    bool (*pin_host)(void *memory, size_t bytes);
    void (*unpin_host)(void *memory);
    void (*page_dma)(const page_store *store, int32_t page, void *host, bool to_host, backend_stream *stream);

    /* A mark in a stream, which has passed once the work before it is done or has failed. NULL on a CPU,
     * whose work is done when it is queued. */
    backend_event *(*event_open)(backend *b, error *err);
    void (*event_record)(backend_event *event, backend_stream *stream);
    bool (*event_has_passed)(backend_event *event);
    void (*event_close)(backend_event *event);
};

/* `device` is "auto", "cpu", "cuda" or "cuda:N". `n_threads` 0 means every core this process may use. */
backend *backend_open(const char *device, int n_threads, error *err);

/* `kernel_set` is "avx512", "avx2", "plain", or NULL for BATON_CPU_KERNELS or else the best one that this
 * processor has. */
backend *backend_open_cpu(const char *kernel_set, int n_threads, error *err);

/* The GPUs that the driver reports; 0 without one, or in a build without CUDA. */
int backend_count_gpus(void);

/* The N of "cuda:N", 0 for "cuda", or else -1. */
int backend_gpu_index(const char *device);

/* Loads the CUDA module, so that programs start on machines with no GPU, driver or CUDA library. */
backend *backend_open_cuda(int index, error *err);
