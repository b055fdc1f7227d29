/* Moves pages for the transfer thread, on a stream of their own. Each call is done on return. Any thread
 * on which the device is current. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/ops.h"
#include "base/error.h"

typedef struct cuda_mover cuda_mover;

/* At the highest priority, a copy does not queue behind all the blocks of a long prefill kernel. */
bool cuda_open_urgent_stream(cudaStream_t *stream, error *err);

cuda_mover *cuda_mover_create(error *err);
void cuda_mover_free(cuda_mover *mover);

bool cuda_mover_gather(cuda_mover *mover, const page_copy_op *op, uint64_t *checksum, error *err);
bool cuda_mover_scatter(cuda_mover *mover, const page_copy_op *op, error *err);
bool cuda_mover_checksum(cuda_mover *mover, const void *staging, size_t bytes, uint64_t *checksum,
                         error *err);
