/* What CUDA kernels share: launching, reductions, BF16 vectors and tensor-core instructions. */
#pragma once

#include <cuda_runtime.h>

extern "C" {
#include "backend/backend.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/macros.h"
}

#define DEVICE static __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

/* Queues a kernel; an empty grid queues nothing. A failure stays in cudaGetLastError for `finish`.
 *
 * From compute capability 9.0 the kernel may start while the one before it still runs, so every thread must
 * call `await_inputs` before it writes global memory, reads what a kernel wrote, or returns. Do not read such
 * memory through __restrict__ or __ldg: the compiler may move those loads above the wait. */
template <typename... Parameters, typename... Arguments>
static void launch_clusters(void (*kernel)(Parameters...), dim3 grid, unsigned cluster, dim3 block,
                            size_t shared_bytes, cudaStream_t stream, Arguments... arguments)
{
    if (grid.x == 0 || grid.y == 0 || grid.z == 0)
        return;
    cudaFuncAttributes needs = {};
    if (POSES_AS && cudaFuncGetAttributes(&needs, kernel) == cudaSuccess)
        CHECK(needs.sharedSizeBytes + shared_bytes <= ANY_GPU_SHARED_BYTES);
    if (shared_bytes > 32 * 1024) /* With its static part, it may pass the default limit of 48 KB. */
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes);
    cudaLaunchAttribute attributes[3] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    size_t n_blocks = (size_t)grid.x * grid.y * grid.z,
           n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount);
    /* A processor changes its split between cache and shared memory only when empty. So a long kernel that
     * wants a large cache waits for the one before it to end. Graphs can record the overlap since CUDA 12.3.
     */
    bool wants_cache = shared_bytes < 32 * 1024 && n_blocks > 16 * n_processors;
    unsigned n_attributes =
        CUDART_VERSION >= 12030 && cuda_attribute(cudaDevAttrComputeCapabilityMajor) >= 9 && !wants_cache;
#if CUDART_VERSION >= 12080
    /* And a small kernel that took a large cache would keep the next one from starting beside it. */
    attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    if (n_attributes && n_blocks <= 2 * n_processors)
        n_attributes++;
#endif
    if (cluster > 1) {
        attributes[n_attributes].id = cudaLaunchAttributeClusterDimension;
        attributes[n_attributes++].val.clusterDim = {cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {grid, block, shared_bytes, stream, attributes, n_attributes};
    cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename... Parameters, typename... Arguments>
static void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Arguments... arguments)
{
    launch_clusters(kernel, grid, 1, block, shared_bytes, stream, arguments...);
}

/* Before `await_inputs`, in a kernel too short to hide the start of the product that follows it. That one may
 * then overlap the kernel before this one too, and load its weights meanwhile. */
DEVICE void let_next_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits until earlier kernels are done, then lets the next one start as far as its own wait. */
DEVICE void await_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* What another block has released is visible after it. */
DEVICE uint32_t load_acquiring(const void *word)
{
    uint32_t seen;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    return seen;
}

/* Tells the compiler that a warp agrees on a value. */
DEVICE uint32_t agreed(uint32_t value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_index()
{
    return agreed(threadIdx.x / WARP);
}

/* Barrier `id` opens when `n_threads`, in whole warps, have either met or only arrived at it. */
DEVICE void meet(int id, int n_threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

DEVICE void arrive(int id, int n_threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

/* Calls `visit(i)` for each i below N, unrolled, so that arrays indexed by i stay in registers. */
template <int N, typename Visit> DEVICE void unrolled(Visit visit)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        visit(i);
}

template <int M, int N, typename Visit> DEVICE void unrolled(Visit visit)
{
    unrolled<M>([&](int i) { unrolled<N>([&](int j) { visit(i, j); }); });
}

/* Reductions over each aligned group of LANES lanes. The whole warp takes part, and all get the result. */
template <int LANES = WARP, typename T> DEVICE T warp_sum(T value)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = WARP, typename T> DEVICE T warp_max(T value)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* The address that another lane holds. The whole warp takes part. */
DEVICE const char *address_in_lane(const char *own, int lane)
{
    return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(own), lane));
}

/* Over a block of whole warps that all take part, and all get it. `warp_totals` is shared memory. */
DEVICE float block_sum(float value, float (&warp_totals)[WARP])
{
    unsigned lane = threadIdx.x % WARP;
    value = warp_sum(value);
    if (lane == 0)
        warp_totals[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? warp_totals[lane] : 0.0f);
}

/* The sum over this lane and those before it. */
template <typename T> DEVICE T warp_sum_through(T value)
{
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, distance);
        value += threadIdx.x % WARP >= distance ? below : 0;
    }
    return value;
}

/* The sum of `value` over the threads before this one, in a block of whole warps that all take part.
 * `warp_totals` is shared memory, which may be written again after the next barrier. */
template <typename T> DEVICE T block_prefix(T value, T (&warp_totals)[WARP], T &total)
{
    unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    T through = warp_sum_through(value);
    if (lane == WARP - 1)
        warp_totals[warp] = through;
    __syncthreads();
    T of_warp = lane < blockDim.x / WARP ? warp_totals[lane] : 0;
    total = warp_sum(of_warp);
    return warp_sum(lane < warp ? of_warp : 0) + through - value;
}

/* Without branches, since a product's epilogue does many in a row. Unlike fminf, these keep NaN. */
DEVICE float swiglu(float gate, float up, gated_activation activation)
{
    gate_terms terms = gate_terms_of(activation.kind);
    float bound = activation.limit > 0 ? activation.limit : INFINITY, power, inverse;
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(bound));
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(bound), "f"(-bound));
    float rate = fmaf(gate * (terms.cubic * -(float)M_LOG2E), gate, terms.slope * -(float)M_LOG2E);
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * rate));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return gate * inverse * (up + terms.shift);
}

DEVICE uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float2 unpack_bf16(uint32_t pair)
{
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

constexpr uint32_t BF16_MINUS_ZEROS = 0x80008000; /* Adding them changes nothing. */

DEVICE uint32_t fma_bf16(uint32_t pair, uint32_t factors, uint32_t addends)
{
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
    return pair;
}

DEVICE void unpack8(float (&to)[8], uint4 bits)
{
    float2 a = unpack_bf16(bits.x), b = unpack_bf16(bits.y), c = unpack_bf16(bits.z), d = unpack_bf16(bits.w);
    to[0] = a.x, to[1] = a.y, to[2] = b.x, to[3] = b.y, to[4] = c.x, to[5] = c.y, to[6] = d.x, to[7] = d.y;
}

/* Eight items, which start on 16 bytes. */
DEVICE void load8(float (&to)[8], const bf16 *from)
{
    unpack8(to, *reinterpret_cast<const uint4 *>(from));
}

DEVICE void load8(float (&to)[8], const float *from)
{
    float4 a = reinterpret_cast<const float4 *>(from)[0], b = reinterpret_cast<const float4 *>(from)[1];
    to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w, to[4] = b.x, to[5] = b.y, to[6] = b.z, to[7] = b.w;
}

DEVICE void store8(bf16 *to, const float (&from)[8])
{
    *reinterpret_cast<uint4 *>(to) = {pack_bf16(from[0], from[1]), pack_bf16(from[2], from[3]),
                                      pack_bf16(from[4], from[5]), pack_bf16(from[6], from[7])};
}

DEVICE void store8(float *to, const float (&from)[8])
{
    reinterpret_cast<float4 *>(to)[0] = {from[0], from[1], from[2], from[3]};
    reinterpret_cast<float4 *>(to)[1] = {from[4], from[5], from[6], from[7]};
}

DEVICE void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Likewise whole pieces of 16 bytes, on Hopper. */
DEVICE void prefetch_bytes([[maybe_unused]] const void *first, [[maybe_unused]] int bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
#endif
}

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes to shared memory. If not `present`, reads nothing and writes zeros. */
DEVICE void copy_async(uint32_t to, const void *from, bool present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

DEVICE void copy_word_async(uint32_t to, const void *from, bool present)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0)
                 : "memory");
}

DEVICE void copy_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING> DEVICE void copy_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four 8 × 8 tiles. Lane l gives the shared address of row l % 8 of tile l / 8. */
DEVICE void load_tiles(uint32_t (&to)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_tiles_transposed(uint32_t (&to)[4], uint32_t row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

/* sum[16, 8] += a[16, 16] · b[8, 16]ᵀ. Lane l holds columns 2 * (l % 4) and the next, of row l / 4 in
 * sum[0..1] and of row l / 4 + 8 in sum[2..3]. */
DEVICE void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
