/* The image encoder's operations on a GPU. The backend's thread makes every call. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/ops_vision.h"

extern const vision_ops cuda_vision_ops;

/* Where a backend queues its work. */
cudaStream_t cuda_stream_of(backend *b);

/* Queued. A launch that fails is left for cudaGetLastError to report. */
void cuda_cut_patches(backend *b, const cut_patches_op *op);
void cuda_place_patches(backend *b, const place_patches_op *op);
void cuda_layer_norm(backend *b, const layer_norm_op *op);
void cuda_gelu(backend *b, const gelu_op *op);
void cuda_rotate_heads(backend *b, const rotate_heads_op *op);
void cuda_attend_images(const vision_attention_spec *spec, const image_rows *images, cudaStream_t stream);

/* Fails if cuDNN is absent, has no kernel for the shape, or disagrees with our own kernel. */
vision_attention *cudnn_attention_open(const vision_attention_spec *spec, cudaStream_t stream, error *err);

/* Tries `candidate` on made-up images of `n_rows`: it must come close to our own kernel, and give an image
 * the same bits with and without a neighbour. Overwrites both buffers. */
bool cuda_probe_vision_attention(vision_attention *candidate, const vision_attention_spec *spec, int n_rows,
                                 cudaStream_t stream, error *err);

#ifdef __cplusplus
}
#endif
