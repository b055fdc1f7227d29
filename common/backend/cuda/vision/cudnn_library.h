/* The part of cuDNN's interface that Baton uses. The library is loaded on demand, so neither building nor
 * starting needs it. Functions return 0 on success. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

#include "base/error.h"

typedef struct cudnn_handle cudnn_handle;
typedef struct cudnn_descriptor cudnn_descriptor;

typedef enum {
    CUDNN_BACKEND_ENGINECFG_DESCRIPTOR = 3,
    CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR = 4,
    CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR = 5,
    CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR = 15,
    CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR = 16,
    CUDNN_BACKEND_TENSOR_DESCRIPTOR = 17,
    CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR = 41,
} cudnn_descriptor_kind;

typedef enum {
    CUDNN_ATTR_ENGINEHEUR_MODE = 200,
    CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH = 201,
    CUDNN_ATTR_ENGINEHEUR_RESULTS = 202,
    CUDNN_ATTR_EXECUTION_PLAN_HANDLE = 400,
    CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG = 401,
    CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE = 402,
    CUDNN_ATTR_OPERATIONGRAPH_HANDLE = 800,
    CUDNN_ATTR_OPERATIONGRAPH_OPS = 801,
    CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT = 900,
    CUDNN_ATTR_TENSOR_DATA_TYPE = 901,
    CUDNN_ATTR_TENSOR_DIMENSIONS = 902,
    CUDNN_ATTR_TENSOR_STRIDES = 903,
    CUDNN_ATTR_TENSOR_UNIQUE_ID = 906,
    CUDNN_ATTR_TENSOR_IS_BY_VALUE = 908,
    CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC = 913,
    CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS = 1000,
    CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
    CUDNN_ATTR_VARIANT_PACK_WORKSPACE = 1003,
    CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC = 2800,
    CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC = 2801,
    CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC = 2802,
    CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC = 2803,
    CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC = 2805,
    CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC = 2809,
    CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC = 2810,
} cudnn_attribute_name;

typedef enum {
    CUDNN_TYPE_HANDLE = 0,
    CUDNN_TYPE_DATA_TYPE = 1,
    CUDNN_TYPE_BOOLEAN = 2,
    CUDNN_TYPE_INT64 = 3,
    CUDNN_TYPE_VOID_PTR = 6,
    CUDNN_TYPE_HEUR_MODE = 8,
    CUDNN_TYPE_BACKEND_DESCRIPTOR = 15,
} cudnn_attribute_type;

enum { CUDNN_DATA_FLOAT = 0, CUDNN_DATA_INT32 = 4, CUDNN_DATA_BFLOAT16 = 9 };
enum { CUDNN_HEUR_MODE_A = 3 };

typedef struct {
    char name[24]; /* "cudnn 9.19.0" */
    int (*create)(cudnn_handle **handle);
    int (*destroy)(cudnn_handle *handle);
    int (*set_stream)(cudnn_handle *handle, cudaStream_t stream);
    int (*create_descriptor)(cudnn_descriptor_kind kind, cudnn_descriptor **descriptor);
    int (*destroy_descriptor)(cudnn_descriptor *descriptor);
    int (*set)(cudnn_descriptor *descriptor, cudnn_attribute_name name, cudnn_attribute_type type,
               int64_t count, const void *values);
    int (*get)(cudnn_descriptor *descriptor, cudnn_attribute_name name, cudnn_attribute_type type,
               int64_t room, int64_t *count, void *values);
    int (*finalize)(cudnn_descriptor *descriptor);
    int (*execute)(cudnn_handle *handle, cudnn_descriptor *plan, cudnn_descriptor *pointers);
    const char *(*error_string)(int status);
    void (*last_error)(char *message, size_t size);
} cudnn_library;

/* It stays loaded. */
bool cudnn_library_load(cudnn_library *library, error *err);

/* If `status` is a failure, describes it as "cuDNN could not DOING: cause". */
bool cudnn_ok(const cudnn_library *library, int status, const char *doing, error *err);

typedef struct {
    cudnn_attribute_name name;
    cudnn_attribute_type type;
    int64_t count; /* 0 leaves it unset */
    const void *values;
} cudnn_attribute;

/* Creates, fills and finalises a descriptor, which the caller destroys. NULL on failure. */
cudnn_descriptor *cudnn_describe(const cudnn_library *library, cudnn_descriptor_kind kind,
                                 const cudnn_attribute *attributes, size_t n_attributes, error *err);
