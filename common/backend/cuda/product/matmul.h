/* Matrix products. The backend's thread makes every call.
 *
 * Our own kernel defines the bits of every product. A cuBLASLt algorithm stands in for it only after giving
 * those same bits at start-up, so results depend neither on the row count nor on what cuBLASLt offers. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/ops.h"
#include "base/error.h"

typedef struct cuda_matmul cuda_matmul;

cuda_matmul *cuda_matmul_create(cudaStream_t stream, error *err);
void cuda_matmul_free(cuda_matmul *matmul);

/* Chooses algorithms for one shape, up to `op->n_rows` rows. Overwrites the input and the output. */
bool cuda_matmul_prepare(cuda_matmul *matmul, const matmul_op *op, error *err);

void cuda_matmul_run(cuda_matmul *matmul, const matmul_op *op);
