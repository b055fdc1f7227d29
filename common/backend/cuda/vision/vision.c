/* The table of the image encoder's operations, and the choice of its attention. */
#include "backend/cuda/vision/vision.h"

#include "backend/cuda/runtime/runtime.h"
#include "base/alloc.h"
#include "base/log.h"

typedef struct {
    vision_attention table; /* first, so that the two convert */
    vision_attention_spec spec;
    cudaStream_t stream;
} native_attention;

static bool run_native(vision_attention *table, const image_rows *images, error *err)
{
    (void)err;
    const native_attention *a = (const native_attention *)table;
    cuda_attend_images(&a->spec, images, a->stream);
    return true;
}

static void close_native(vision_attention *a)
{
    free(a);
}

static vision_attention *attention_open(backend *b, vision_attention_kind kind,
                                        const vision_attention_spec *spec, error *err)
{
    /* On Hopper ours is the faster. */
    if (kind == VISION_ATTENTION_AUTO && cuda_attribute(cudaDevAttrComputeCapabilityMajor) == 9)
        kind = VISION_ATTENTION_NATIVE;
    if (kind != VISION_ATTENTION_NATIVE) {
        vision_attention *library = cudnn_attention_open(spec, cuda_stream_of(b), err);
        if (library || kind == VISION_ATTENTION_CUDNN)
            return library;
        log_info("images use Baton's own attention: %s", err->message);
    }
    native_attention *a = xmalloc(sizeof *a);
    *a = (native_attention){{"native", run_native, close_native}, *spec, cuda_stream_of(b)};
    return &a->table;
}

const vision_ops cuda_vision_ops = {
    .cut_patches = cuda_cut_patches,
    .place_patches = cuda_place_patches,
    .layer_norm = cuda_layer_norm,
    .gelu = cuda_gelu,
    .rotate_heads = cuda_rotate_heads,
    .attention_open = attention_open,
};
