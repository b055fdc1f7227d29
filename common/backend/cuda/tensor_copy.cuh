/* Hopper's copy engine, which fills the panels of warp_groups.cuh without holding up any warp. */
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "backend/cuda/warp_groups.cuh"

/* Describes rows of BF16, to be copied `n_lines` at a time. The driver's function is looked up, since the
 * module must load where there is no driver. */
static inline bool describe_rows(CUtensorMap *map, void *first, int width, int n_lines)
{
    static auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuTensorMapEncodeTiled"));
    cuuint64_t sizes[] = {(cuuint64_t)width, INT32_MAX}, strides[] = {width * sizeof(bf16)};
    cuuint32_t box[] = {LINE_ITEMS, (cuuint32_t)n_lines}, steps[] = {1, 1};
    return encode &&
           encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, first, sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* In shared memory. It counts the bytes that arrive, in rounds. */
struct arrival {
    uint64_t state;

    /* One thread, before a barrier. */
    __device__ void open()
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
        publish_to_groups();
    }

    /* One thread begins a round, and then starts its copies. */
    __device__ void expect(int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    __device__ void copy_panel(void *to, const CUtensorMap &map, int row, int column)
    {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
                     "{%2, %3}], [%4];" ::"r"(shared_address(to)),
                     "l"(&map), "r"(column), "r"(row), "r"(shared_address(this))
                     : "memory");
    }

    __device__ void await(int round)
    {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                     "@!done bra again;}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};
