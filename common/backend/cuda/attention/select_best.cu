/* The indexer of sparse attention, part two: a block lists the best of one row's ranks, by radix selection.
 *
 * It finds the least chosen rank digit by digit. As soon as the keys that may still be chosen fit in shared
 * memory, it goes on with those alone. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int LIST_THREADS = 512, OWN_KEYS = 16, ROUND_KEYS = LIST_THREADS * OWN_KEYS;
constexpr int N_DIGITS = 1 << 12, OWN_DIGITS = N_DIGITS / LIST_THREADS, MAX_KEPT = 6144;

struct list_memory {
    alignas(16) int counts[N_DIGITS];
    alignas(16) uint32_t kept_ranks[MAX_KEPT];
    int kept_keys[MAX_KEPT];
    int warp_totals[2][WARP];
    int digit, n_higher, n_equal;
};

/* In the order of their keys. Without `keys`, they are all the row's. */
struct candidates {
    const uint32_t *ranks;
    const int *keys;
    int count;

    /* Returns a mask of those that are present. */
    __device__ __forceinline__ uint32_t load(uint32_t (&to)[OWN_KEYS], int first) const
    {
        unrolled<OWN_KEYS / 4>([&](int i) {
            uint4 four = first + 4 * i < count ? reinterpret_cast<const uint4 *>(ranks + first)[i] : uint4{};
            to[4 * i] = four.x, to[4 * i + 1] = four.y, to[4 * i + 2] = four.z, to[4 * i + 3] = four.w;
        });
        return (1u << min(max(count - first, 0), OWN_KEYS)) - 1;
    }
};

/* Counts the digits from bit `shift` to bit `top`, of the ranks that agree with `least` above those. */
DEVICE void count_digits(list_memory &shared, const candidates &from, uint32_t least, int shift, int top)
{
    unrolled<OWN_DIGITS / 4>(
        [&](int i) { reinterpret_cast<int4 *>(shared.counts)[i * LIST_THREADS + threadIdx.x] = {}; });
    __syncthreads();
    uint32_t n_digits = 1u << (top - shift);
    for (int first = threadIdx.x * OWN_KEYS; first < from.count; first += ROUND_KEYS) {
        uint32_t ranks[OWN_KEYS], present = from.load(ranks, first);
        unrolled<OWN_KEYS>([&](int i) {
            uint32_t digit = (ranks[i] ^ least) >> shift;
            if (digit < n_digits && present >> i & 1)
                atomicAdd(&shared.counts[digit], 1);
        });
    }
    __syncthreads();
}

/* The digit at which the count from the top reaches `n_wanted`. */
DEVICE void find_digit(list_memory &shared, int n_wanted)
{
    int first = N_DIGITS - (threadIdx.x + 1) * OWN_DIGITS, counts[OWN_DIGITS], sum = 0, total;
    unrolled<OWN_DIGITS>([&](int i) { sum += counts[i] = shared.counts[first + OWN_DIGITS - 1 - i]; });
    int n_higher = block_prefix(sum, shared.warp_totals[0], total);
    unrolled<OWN_DIGITS>([&](int i) {
        if (n_higher < n_wanted && n_wanted <= n_higher + counts[i])
            shared.digit = first + OWN_DIGITS - 1 - i, shared.n_higher = n_higher, shared.n_equal = counts[i];
        n_higher += counts[i];
    });
    __syncthreads();
}

/* Calls `keep(place, key, rank)` for those above `least`, and for the first `n_ties` that equal it. */
template <typename Keep>
DEVICE void keep_best(list_memory &shared, const candidates &from, uint32_t least, int n_ties, Keep keep)
{
    static_assert(ROUND_KEYS < 1 << 15, "two counts share a word");
    int n_kept = 0;
    for (int round = 0; round * ROUND_KEYS < from.count; round++) {
        int first = round * ROUND_KEYS + threadIdx.x * OWN_KEYS, total;
        uint32_t ranks[OWN_KEYS], present = from.load(ranks, first), higher = 0, tied = 0;
        unrolled<OWN_KEYS>(
            [&](int i) { higher |= (ranks[i] > least) << i, tied |= (ranks[i] == least) << i; });
        higher &= present, tied &= present;
        int before = block_prefix(__popc(higher) | __popc(tied) << 16, shared.warp_totals[round % 2], total);
        int place = n_kept + (before & 0xffff) + min(before >> 16, n_ties),
            ties_left = n_ties - (before >> 16);
        for (uint32_t left = higher | tied; left; left &= left - 1) {
            int i = __ffs(left) - 1;
            if (higher >> i & 1 || ties_left-- > 0)
                keep(place++, from.keys ? from.keys[first + i] : first + i, from.ranks[first + i]);
        }
        n_kept += (total & 0xffff) + min(total >> 16, n_ties);
        n_ties -= min(total >> 16, n_ties);
    }
}

static __global__ void __launch_bounds__(LIST_THREADS, 3)
    list_kernel(const __grid_constant__ select_rows_op op)
{
    extern __shared__ list_memory list_memories[];
    list_memory &shared = list_memories[0];
    size_t row = gridDim.x - 1 - blockIdx.x;
    candidates from = {op.scratch + row * op.max_keys, nullptr, kv_rows_seen(&op.keys, row)};
    await_inputs();
    if (from.count <= op.max_chosen)
        return;
    uint32_t least = 0;
    int n_ties = op.max_chosen;
#pragma unroll 1
    for (int top = 32, shift = 20; top > 0; top = shift, shift -= 10) {
        count_digits(shared, from, least, shift, top);
        find_digit(shared, n_ties);
        least |= (uint32_t)shared.digit << shift;
        n_ties -= shared.n_higher;
        int n_left = op.max_chosen - n_ties + shared.n_equal;
        if (n_left == op.max_chosen) { /* All that are left are chosen. */
            n_ties = n_left;
            break;
        }
        if (from.count > ROUND_KEYS && n_left <= MAX_KEPT && shift > 0) {
            keep_best(shared, from, least, n_left, [&](int place, int key, uint32_t rank) {
                shared.kept_keys[place] = key;
                shared.kept_ranks[place] = rank;
            });
            from = {shared.kept_ranks, shared.kept_keys, n_left};
        }
    }
    int32_t *list = op.chosen + row * op.max_chosen;
    keep_best(shared, from, least, n_ties, [&](int place, int key, uint32_t) { list[place] = key; });
}

void cuda_list_best(const select_rows_op *op, cudaStream_t stream)
{
    launch(list_kernel, op->n_rows, LIST_THREADS, sizeof(list_memory), stream, *op);
}
