/* Paged attention on tensor cores. The backend's thread makes every call, and work goes to one stream. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/backend.h"

typedef struct cuda_attention cuda_attention;

/* Takes all scratch memory from the current device. Fails, naming the size, if it has no kernel for it. */
cuda_attention *cuda_attention_create(const backend_limits *limits, cudaStream_t stream, error *err);

/* Accepts NULL. */
void cuda_attention_free(cuda_attention *attention);

/* Queued. A launch that fails is left for cudaGetLastError to report. */
void cuda_gqa_prefill(cuda_attention *attention, const attention_op *op);
void cuda_gqa_decode(cuda_attention *attention, const attention_op *op);
void cuda_mla_prefill(cuda_attention *attention, const attention_op *op);
void cuda_mla_decode(cuda_attention *attention, const attention_op *op);
void cuda_sparse_attention(cuda_attention *attention, const sparse_attention_op *op);

#ifdef __cplusplus
}
#endif
