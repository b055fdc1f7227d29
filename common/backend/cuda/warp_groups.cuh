/* Hopper's tensor-core instruction, which four warps issue together and which runs in the background.
 *
 * Its operands in shared memory are panels: lines of 64 BF16 columns that start on 1,024 bytes. The 16-byte
 * pieces of a line are permuted by the line's number, which also keeps other reads off each other's banks. */
#pragma once

#include "backend/cuda/device.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARP_GROUPS = true;
#else
constexpr bool HAS_WARP_GROUPS = false;
#endif

constexpr int GROUP_THREADS = 4 * WARP, LINE_ITEMS = 64, LINE_BYTES = 128;

static inline bool device_has_warp_groups()
{
    return cuda_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

DEVICE uint32_t piece_offset(int line, int piece)
{
    return line * LINE_BYTES + (piece ^ line % 8) * 16;
}

/* `panel_bytes` matters only to a transposed operand that is wider than a line. */
DEVICE uint64_t describe_lines(uint32_t address, uint32_t panel_bytes = 16)
{
    return (address & 0x3ffff) >> 4 | (uint64_t)(panel_bytes >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(s, i) "+f"(s[i][0]), "+f"(s[i][1]), "+f"(s[i][2]), "+f"(s[i][3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 1), SUMS_4(s, i + 2), SUMS_4(s, i + 3)
#define SUMS_32(s) SUMS_16(s, 0), SUMS_16(s, 4)
#define SUMS_64(s) SUMS_32(s), SUMS_16(s, 8), SUMS_16(s, 12)
#define LIST_32                                                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                                 \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST_64                                                                                              \
    LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "             \
            "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS(a, b) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define GROUP_MMA(n, list) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" list "}, "

/* Starts sums[64, 8 N] += a[64, 16] · b[8 N, 16]ᵀ. Each warp gets 16 rows, laid out as by mma_bf16. With
 * TRANSPOSED, b's lines run along the output's columns. */
template <bool TRANSPOSED = false, int N> DEVICE void group_mma(float (&sums)[N][4], uint64_t a, uint64_t b)
{
    if constexpr (N == 8)
        asm volatile(GROUP_MMA(64, LIST_32) "%32, %33, 1, 1, 1, 0, %34;"
                     : SUMS_32(sums)
                     : "l"(a), "l"(b), "n"(+TRANSPOSED)
                     : "memory");
    else
        asm volatile(GROUP_MMA(128, LIST_64) "%64, %65, 1, 1, 1, 0, %66;"
                     : SUMS_64(sums)
                     : "l"(a), "l"(b), "n"(+TRANSPOSED)
                     : "memory");
}

/* The same with each warp's part of `a` in registers, as mma_bf16 takes it. */
template <int N> DEVICE void group_mma(float (&sums)[N][4], const uint32_t (&a)[4], uint64_t b)
{
    if constexpr (N == 8)
        asm volatile(GROUP_MMA(64, LIST_32) "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                     : SUMS_32(sums)
                     : OPERANDS(a, b)
                     : "memory");
    else
        asm volatile(GROUP_MMA(128, LIST_64) "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : SUMS_64(sums)
                     : OPERANDS(a, b)
                     : "memory");
}

/* Keeps the compiler from moving uses of these registers across this point. */
template <int N> DEVICE void pin(float (&sums)[N][4])
{
    unrolled<N>([&](int i) { asm volatile("" : SUMS_4(sums, i)::"memory"); });
}

template <int N> DEVICE void pin(uint32_t (&operands)[N][4])
{
    unrolled<N, 4>([&](int i, int j) { asm volatile("" : "+r"(operands[i][j])::"memory"); });
}

/* Between writing registers and the products that use them. */
DEVICE void group_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Ends a batch of products, and waits until at most PENDING batches are unfinished. */
template <int PENDING = 0> DEVICE void group_finish()
{
    asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)
                 : "memory");
}

/* Between this thread's writes to shared memory and the barrier before products read them. */
DEVICE void publish_to_groups()
{
    if constexpr (HAS_WARP_GROUPS)
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
