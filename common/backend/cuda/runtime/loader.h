/* Moves weights from host memory to the device. While the GPU takes one piece, the next is being copied into
 * pinned memory. The backend's thread makes every call. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/ops.h"
#include "base/error.h"

typedef struct cuda_loader cuda_loader;

cuda_loader *cuda_loader_create(cudaStream_t stream, error *err);
void cuda_loader_free(cuda_loader *loader);

/* Queued; the source has been read on return. */
void cuda_loader_load(cuda_loader *loader, const matrix *m, const matrix_rows *rows);
