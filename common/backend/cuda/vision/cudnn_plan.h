/* One of cuDNN's attention kernels, compiled for a batch of packed images of bounded size. */
#pragma once

#include "backend/cuda/vision/cudnn_library.h"
#include "base/dtype.h"

typedef struct cudnn_plan cudnn_plan;

typedef struct {
    int n_images, max_image_rows, n_heads, head_dim;
} cudnn_shape;

/* Takes the first kernel, in cuDNN's order of preference, that compiles. Freeing accepts NULL. */
cudnn_plan *cudnn_plan_create(const cudnn_library *library, cudnn_handle *handle, cudnn_shape shape,
                              error *err);
void cudnn_plan_free(cudnn_plan *plan);

/* Device pointers. An image that the batch does not need has a length of 0. */
typedef struct {
    bf16 *qkv, *out;                    /* laid out as in vision_attention_spec */
    int32_t *lengths;                   /* [n_images] */
    int32_t *qkv_offsets, *out_offsets; /* [n_images + 1], in items */
} cudnn_batch;

/* Queued on the handle's stream. */
bool cudnn_plan_run(const cudnn_plan *plan, const cudnn_batch *batch, error *err);
