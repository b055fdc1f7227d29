/* The forms of `wgmma` that products use: 64 lines by 8 to 128, over 32 bytes of each. */
#pragma once

#include "backend/cuda/runtime/warp_groups.cuh"

#define STEP_4 "%0, %1, %2, %3"
#define STEP_8 STEP_4 ", %4, %5, %6, %7"
#define STEP_16 STEP_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STEP_NAME(n, form, list) "wgmma.mma_async.sync.aligned.m64n" #n form " {" list "}, "

/* Each starts sums += a · bᵀ, or = without ADDS. The numbers are those of the operands after the sums. */
#define STEP_FORMS(n, list, p, q, r, s, t, u, ...)                                                           \
    template <dtype TYPE, bool ADDS>                                                                         \
    DEVICE void group_step(float(&sums)[(n) / 8][4], uint64_t a, uint64_t b)                                 \
    {                                                                                                        \
        if constexpr (TYPE == DTYPE_BF16)                                                                    \
            asm volatile(STEP_NAME(n, "k16.f32.bf16.bf16", list) "%" #p ", %" #q ", %" #r ", 1, 1, 0, 0;"    \
                         : __VA_ARGS__                                                                       \
                         : "l"(a), "l"(b), "n"(+ADDS)                                                        \
                         : "memory");                                                                        \
        else                                                                                                 \
            asm volatile(STEP_NAME(n, "k32.f32.e4m3.e4m3", list) "%" #p ", %" #q ", %" #r ", 1, 1;"          \
                         : __VA_ARGS__                                                                       \
                         : "l"(a), "l"(b), "n"(+ADDS)                                                        \
                         : "memory");                                                                        \
    }                                                                                                        \
    template <dtype TYPE, bool ADDS>                                                                         \
    DEVICE void group_step(float(&sums)[(n) / 8][4], const uint32_t(&a)[4], uint64_t b)                      \
    {                                                                                                        \
        if constexpr (TYPE == DTYPE_BF16)                                                                    \
            asm volatile(STEP_NAME(n, "k16.f32.bf16.bf16", list) "{%" #p ", %" #q ", %" #r ", %" #s          \
                                                                 "}, %" #t ", %" #u ", 1, 1, 0;"             \
                         : __VA_ARGS__                                                                       \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+ADDS)                    \
                         : "memory");                                                                        \
        else                                                                                                 \
            asm volatile(STEP_NAME(n, "k32.f32.e4m3.e4m3", list) "{%" #p ", %" #q ", %" #r ", %" #s          \
                                                                 "}, %" #t ", %" #u ", 1, 1;"                \
                         : __VA_ARGS__                                                                       \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+ADDS)                    \
                         : "memory");                                                                        \
    }

STEP_FORMS(8, STEP_4, 4, 5, 6, 7, 8, 9, SUMS_4(sums, 0))
STEP_FORMS(16, STEP_8, 8, 9, 10, 11, 12, 13, SUMS_4(sums, 0), SUMS_4(sums, 1))
STEP_FORMS(32, STEP_16, 16, 17, 18, 19, 20, 21, SUMS_16(sums, 0))
STEP_FORMS(64, LIST_32, 32, 33, 34, 35, 36, 37, SUMS_32(sums))
STEP_FORMS(128, LIST_64, 64, 65, 66, 67, 68, 69, SUMS_64(sums))

/* Gives each step's operand, of lines in shared memory. */
struct line_steps {
    uint64_t first;

    __device__ uint64_t operator()(int step) const
    {
        return first + 2 * step;
    }

    __device__ line_steps from_line(int line) const
    {
        return {first + line * LINE_BYTES / 16};
    }
};

DEVICE line_steps steps_of(uint32_t lines)
{
    return {describe_lines(lines)};
}

/* A line's four steps. */
template <dtype TYPE, bool ADDS, int N, typename B>
DEVICE void group_line(float (&sums)[N][4], line_steps a, B b)
{
    group_step<TYPE, ADDS>(sums, a(0), b(0));
    unrolled<3>([&](int i) { group_step<TYPE, true>(sums, a(i + 1), b(i + 1)); });
}

template <dtype TYPE, bool ADDS, int N, typename B>
DEVICE void group_line(float (&sums)[N][4], const uint32_t (&a)[4][4], B b)
{
    group_step<TYPE, ADDS>(sums, a[0], b(0));
    group_step<TYPE, true>(sums, a[1], b(1));
    group_step<TYPE, true>(sums, a[2], b(2));
    group_step<TYPE, true>(sums, a[3], b(3));
}
