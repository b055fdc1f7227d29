/* Hopper's copy engine, which fills the panels of warp_groups.cuh without holding up any warp. */
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "backend/cuda/runtime/warp_groups.cuh"

/* A tensor whose innermost dimension is a line, copied `box` at a time. The driver's function is looked up,
 * since the module must load where there is no driver. */
static inline CUtensorMap
describe_tensor(CUtensorMapDataType type, int rank, void *first, const cuuint64_t *sizes,
                const cuuint64_t *strides, const cuuint32_t *box,
                CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
{
    static auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuTensorMapEncodeTiled"));
    cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map;
    CHECK(encode &&
          encode(&map, type, rank, first, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
    return map;
}

/* Rows of BF16, in whole panels, to be copied `n_panels` of `n_lines` at a time. */
static inline CUtensorMap describe_rows(void *first, int width, int n_lines, int n_panels)
{
    cuuint64_t sizes[] = {LINE_ITEMS, INT32_MAX, (cuuint64_t)width / LINE_ITEMS};
    cuuint64_t strides[] = {width * sizeof(bf16), LINE_BYTES};
    cuuint32_t box[] = {LINE_ITEMS, (cuuint32_t)n_lines, (cuuint32_t)n_panels};
    return describe_tensor(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, first, sizes, strides, box);
}

/* With READ_ONCE the L2 cache keeps everything else in preference. */
template <bool READ_ONCE> DEVICE uint64_t cache_policy()
{
    uint64_t policy;
    if constexpr (READ_ONCE)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* One thread sends a box from shared memory, after `publish_to_groups` in those that wrote it. */
DEVICE void store_box(const CUtensorMap &map, int x, int y, int z, const void *from)
{
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(x),
        "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
}

DEVICE void store_commit()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Until all but this thread's last PENDING commits have left shared memory. */
template <int PENDING> DEVICE void store_wait()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* In shared memory. It counts the threads and bytes that arrive, in rounds. Round -1 is over from the start.
 */
struct arrival {
    uint64_t state;

    /* One thread, before a barrier, and before `publish_to_groups` if the copy engine is to use it. */
    __device__ void open(int n_threads = 1)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(n_threads)
                     : "memory");
    }

    /* This thread arrives once all its `copy_async` so far have landed. */
    __device__ void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* One thread begins a round, and then starts its copies. */
    __device__ void expect(int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    template <bool READ_ONCE>
    __device__ void copy_panels(void *to, const CUtensorMap &map, int row, int panel)
    {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
            "l"(&map), "r"(0), "r"(row), "r"(panel), "r"(shared_address(this)), "l"(cache_policy<READ_ONCE>())
            : "memory");
    }

    __device__ void copy_bytes(void *to, const void *from, int bytes)
    {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                shared_address(to)),
            "l"(from), "r"(bytes), "r"(shared_address(this))
            : "memory");
    }

    __device__ bool is_over(int round)
    {
        uint32_t over;
        asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
                     "selp.u32 %0, 1, 0, done;}"
                     : "=r"(over)
                     : "r"(shared_address(this)), "r"(round & 1)
                     : "memory");
        return over;
    }

    __device__ void await(int round)
    {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                     "@!done bra again;}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

/* Tiles that pass from a warp group that loads to two that multiply. The nth takes slot n % SLOTS. */
template <int SLOTS> struct tile_queue {
    arrival filled[SLOTS], freed[SLOTS];

    __device__ void open(int n_fillers = GROUP_THREADS)
    {
        unrolled<SLOTS>(
            [&](int slot) { filled[slot].open(n_fillers), freed[slot].open(2 * GROUP_THREADS / WARP); });
    }

    __device__ void await_room(unsigned n)
    {
        freed[n % SLOTS].await(n / SLOTS - 1);
    }

    __device__ void await_tile(unsigned n)
    {
        filled[n % SLOTS].await(n / SLOTS);
    }

    __device__ void free(unsigned n)
    {
        if (threadIdx.x % WARP == 0)
            freed[n % SLOTS].arrive();
    }
};
