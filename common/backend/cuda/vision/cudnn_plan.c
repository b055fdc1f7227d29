#include "backend/cuda/vision/cudnn_plan.h"

#include <math.h>

#include "backend/cuda/runtime/runtime.h"
#include "base/macros.h"
#include "base/vec.h"

/* A tensor's id is 1 + its number here. */
enum { QUERIES, KEYS, VALUES, OUT, N_PACKED };
enum { OFFSETS = N_PACKED, QUERY_LENGTHS = OFFSETS + N_PACKED, KEY_LENGTHS, SCALE, N_TENSORS };

enum { RANK = 4, MAX_ENGINES = 8 };

struct cudnn_plan {
    const cudnn_library *library;
    cudnn_handle *handle;
    cudnn_shape shape;
    VEC(cudnn_descriptor *) descriptors; /* all of them, in the order of their making */
    cudnn_descriptor *execution;
    void *workspace;
};

static cudnn_descriptor *describe(cudnn_plan *p, cudnn_descriptor_kind kind,
                                  const cudnn_attribute *attributes, size_t n_attributes, error *err)
{
    cudnn_descriptor *descriptor = cudnn_describe(p->library, kind, attributes, n_attributes, err);
    if (descriptor)
        vec_push(&p->descriptors, descriptor);
    return descriptor;
}

typedef struct {
    int type;
    int64_t sizes[RANK], strides[RANK];
} tensor_layout;

static tensor_layout layout_of(const cudnn_shape *s, int tensor)
{
    if (tensor == SCALE)
        return (tensor_layout){CUDNN_DATA_FLOAT, {1, 1, 1, 1}, {1, 1, 1, 1}};
    if (tensor >= OFFSETS)
        return (tensor_layout){
            CUDNN_DATA_INT32, {s->n_images + (tensor < QUERY_LENGTHS), 1, 1, 1}, {1, 1, 1, 1}};
    int64_t stride = (int64_t)(tensor == OUT ? 1 : 3) * s->n_heads * s->head_dim;
    return (tensor_layout){CUDNN_DATA_BFLOAT16,
                           {s->n_images, s->n_heads, s->max_image_rows, s->head_dim},
                           {s->max_image_rows * stride, s->head_dim, stride, 1}};
}

static cudnn_descriptor *describe_tensor(cudnn_plan *p, int tensor, cudnn_descriptor *offsets, error *err)
{
    tensor_layout layout = layout_of(&p->shape, tensor);
    int64_t id = 1 + tensor, alignment = 16;
    bool on_host = tensor == SCALE;
    const cudnn_attribute attributes[] = {
        {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &layout.type},
        {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, RANK, layout.sizes},
        {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, RANK, layout.strides},
        {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &id},
        {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment},
        {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, on_host, &on_host},
        {CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, CUDNN_TYPE_BACKEND_DESCRIPTOR, offsets != NULL, &offsets},
    };
    return describe(p, CUDNN_BACKEND_TENSOR_DESCRIPTOR, attributes, COUNT_OF(attributes), err);
}

static cudnn_descriptor *describe_operation(cudnn_plan *p, error *err)
{
    cudnn_descriptor *tensors[N_TENSORS];
    for (int i = N_TENSORS - 1; i >= 0; i--) {
        tensors[i] = describe_tensor(p, i, i < N_PACKED ? tensors[OFFSETS + i] : NULL, err);
        if (!tensors[i])
            return NULL;
    }
    const cudnn_attribute_type type = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    const cudnn_attribute attributes[] = {
        {CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, type, 1, &tensors[QUERIES]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, type, 1, &tensors[KEYS]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, type, 1, &tensors[VALUES]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, type, 1, &tensors[OUT]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, type, 1, &tensors[SCALE]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC, type, 1, &tensors[QUERY_LENGTHS]},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC, type, 1, &tensors[KEY_LENGTHS]},
    };
    return describe(p, CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, attributes, COUNT_OF(attributes), err);
}

static cudnn_descriptor *describe_search(cudnn_plan *p, cudnn_descriptor *operation, error *err)
{
    const cudnn_attribute parts[] = {
        {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &operation},
        {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &p->handle},
    };
    cudnn_descriptor *graph =
        describe(p, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, parts, COUNT_OF(parts), err);
    const cudnn_attribute wishes[] = {
        {CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &graph},
        {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &(int){CUDNN_HEUR_MODE_A}},
    };
    return graph ? describe(p, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, wishes, COUNT_OF(wishes), err) : NULL;
}

/* Never by timing them: workers of one numeric class must all choose the same. */
static bool compile(cudnn_plan *p, cudnn_descriptor *search, error *err)
{
    const cudnn_library *l = p->library;
    cudnn_descriptor *engines[MAX_ENGINES];
    for (int i = 0; i < MAX_ENGINES; i++) {
        if (!cudnn_ok(l, l->create_descriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &engines[i]),
                      "list kernels", err))
            return false;
        vec_push(&p->descriptors, engines[i]);
    }
    int64_t n_engines = 0;
    int status = l->get(search, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_ENGINES,
                        &n_engines, engines);
    if (!cudnn_ok(l, status, "list kernels", err))
        return false;
    error_set(err, "%s has no attention for packed heads of %d on this GPU", l->name, p->shape.head_dim);
    for (int i = 0; i < MIN(n_engines, MAX_ENGINES) && !p->execution; i++) {
        const cudnn_attribute attributes[] = {
            {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &p->handle},
            {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engines[i]},
        };
        p->execution =
            describe(p, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, attributes, COUNT_OF(attributes), err);
    }
    return p->execution != NULL;
}

static bool take_workspace(cudnn_plan *p, error *err)
{
    int64_t bytes = 0, count;
    int status = p->library->get(p->execution, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                                 &count, &bytes);
    if (!cudnn_ok(p->library, status, "size its workspace", err))
        return false;
    p->workspace = cuda_alloc(bytes);
    return p->workspace || FAIL(err, "too little GPU memory is left for cuDNN's attention");
}

cudnn_plan *cudnn_plan_create(const cudnn_library *library, cudnn_handle *handle, cudnn_shape shape,
                              error *err)
{
    if (layout_of(&shape, QUERIES).strides[0] * shape.n_images > INT32_MAX) {
        error_set(err, "images of %d patches are too large for cuDNN's offsets", shape.max_image_rows);
        return NULL;
    }
    cudnn_plan *p = xmalloc(sizeof *p);
    *p = (cudnn_plan){.library = library, .handle = handle, .shape = shape};
    cudnn_descriptor *operation = describe_operation(p, err);
    cudnn_descriptor *search = operation ? describe_search(p, operation, err) : NULL;
    if (search && compile(p, search, err) && take_workspace(p, err))
        return p;
    cudnn_plan_free(p);
    return NULL;
}

void cudnn_plan_free(cudnn_plan *p)
{
    if (!p)
        return;
    cudaFree(p->workspace);
    for (size_t i = p->descriptors.count; i > 0; i--)
        p->library->destroy_descriptor(p->descriptors.items[i - 1]);
    vec_free(&p->descriptors);
    free(p);
}

bool cudnn_plan_run(const cudnn_plan *p, const cudnn_batch *batch, error *err)
{
    _Alignas(16) float scale = 1 / sqrtf((float)p->shape.head_dim);
    size_t width = (size_t)p->shape.n_heads * p->shape.head_dim;
    void *pointers[N_TENSORS] = {[OUT] = batch->out,
                                 [OFFSETS + OUT] = batch->out_offsets,
                                 [QUERY_LENGTHS] = batch->lengths,
                                 [KEY_LENGTHS] = batch->lengths,
                                 [SCALE] = &scale};
    for (int i = QUERIES; i <= VALUES; i++) {
        pointers[i] = batch->qkv + i * width;
        pointers[OFFSETS + i] = batch->qkv_offsets;
    }
    int64_t ids[N_TENSORS];
    for (int i = 0; i < N_TENSORS; i++)
        ids[i] = 1 + i;
    const cudnn_attribute attributes[] = {
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, N_TENSORS, pointers},
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, N_TENSORS, ids},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &p->workspace},
    };
    const cudnn_library *l = p->library;
    cudnn_descriptor *bound =
        cudnn_describe(l, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, attributes, COUNT_OF(attributes), err);
    if (!bound)
        return false;
    bool ok = cudnn_ok(l, l->execute(p->handle, p->execution, bound), "run attention", err);
    l->destroy_descriptor(bound);
    return ok;
}
