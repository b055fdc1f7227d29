/* Hopper's products for many rows, in tiles of 128 rows by 256 channels. Two warp groups have half of the
 * rows each, so one thread holds a gate and its partner, and four hold a whole block of what they activate.
 * Where those are too few to fill the GPU, FP8 products that activate nothing take tiles of half the
 * channels.
 */
#include "backend/cuda/product/stages.cuh"

constexpr int HALF_CHANNELS = WIDE_CHANNELS / 2, HALF_PIECES = HALF_CHANNELS / 8, WARP_ROWS = 16;
constexpr int OUTPUT_BYTES = 2 * GROUP_THREADS / WARP * WARP_ROWS * LINE_BYTES;

template <dtype TYPE> using wide_shape = stage_shape<TYPE, TYPE, WIDE_ROWS, 1, 2>;

template <dtype TYPE, int HALVES> struct wide_sums {
    static constexpr int CHANNELS = HALVES * HALF_CHANNELS, PIECES = HALVES * HALF_PIECES;
    const staged_product &job;
    stage_ring ring;
    int warp = warp_index() - GROUP_THREADS / WARP, lane = threadIdx.x % WARP;
    int own_row; /* where the warp's row lane % 16 goes, or -1 */
    float totals[PIECES][4];

    __device__ auto input_steps() const
    {
        return steps_of(shared_address(ring.stage()) + (CHANNELS + warp / 4 * WIDE_ROWS / 2) * LINE_BYTES);
    }

    __device__ void await_stage() const
    {
        ring.await_stage(job.p.groups.in_rows != nullptr);
    }

    /* Returns the stage's index. */
    template <bool ADDS> __device__ __forceinline__ int begin_bf16()
    {
        await_stage();
        auto inputs = input_steps(), weights = steps_of(shared_address(ring.stage()));
        group_begin();
        group_mma<false, ADDS>(totals, inputs(0), weights(0));
        unrolled<LINE_STEPS - 1>([&](int i) { group_mma(totals, inputs(i + 1), weights(i + 1)); });
        group_end_batch();
        int index = ring.index;
        ring.advance();
        return index;
    }

    __device__ __forceinline__ void multiply_bf16()
    {
        pin(totals);
        int before = begin_bf16<false>();
        for (int step = 1; step < job.plan.n_steps; step++) {
            int current = begin_bf16<true>();
            group_wait<1>();
            ring.free(before);
            before = current;
        }
        group_wait();
        pin(totals);
        ring.free(before);
    }

    /* While one warp group promotes, the other has the tensor cores. */
    __device__ __forceinline__ void multiply_fp8()
    {
        float sums[HALF_PIECES][4];
        unrolled<PIECES, 4>([&](int piece, int i) { totals[piece][i] = 0; });
        for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
            await_stage();
            auto weight_scales = reinterpret_cast<const float *>(ring.scales());
            const float *row_scales = weight_scales + CHANNELS / GROUP_ROWS + warp * WARP_ROWS + lane / 4;
            unrolled<HALVES>([&](int half) {
                group_begin();
                group_line<TYPE, false>(
                    sums, input_steps(),
                    steps_of(shared_address(ring.stage()) + half * HALF_CHANNELS * LINE_BYTES));
                group_end_batch();
                float scale = weight_scales[half * HALF_PIECES];
                float2 across = {row_scales[0] * scale, row_scales[8] * scale};
                group_wait();
                pin(sums);
                if (half == HALVES - 1)
                    ring.free(ring.index);
                unrolled<HALF_PIECES>([&](int piece) {
                    promote(totals[half * HALF_PIECES + piece], sums[piece], across, {1, 1});
                });
                pin(totals);
            });
        }
    }

    __device__ __forceinline__ void finish(const product_tile &tile)
    {
        unrolled<PIECES>([&](int piece) {
            lane_finish columns(job.p, tile, {piece * 8 + lane % 4 * 2, 1});
            unrolled<4>([&](int i) { totals[piece][i] = columns.sides[i % 2](totals[piece][i]); });
        });
    }

    __device__ char *lines() const
    {
        return ring.memory + job.plan.extra_at + warp * WARP_ROWS * LINE_BYTES;
    }

    /* The first `n_bytes` of each of the warp's lines leave shared memory. */
    __device__ __forceinline__ void send_lines(void *out, int64_t row_bytes, int n_bytes) const
    {
        __syncwarp();
        unrolled<4>([&](int i) {
            int line = 4 * i + lane / 8, row = __shfl_sync(ALL_LANES, own_row, line);
            if (row >= 0 && lane % 8 * 16 < n_bytes)
                reinterpret_cast<uint4 *>((char *)out + row * row_bytes)[lane % 8] =
                    *reinterpret_cast<const uint4 *>(lines() + piece_offset(line, lane % 8));
        });
        __syncwarp();
    }

    /* `pair(piece, side)` gives two BF16 values of the lane's upper or lower row. */
    template <int N_PIECES, typename Pair>
    __device__ __forceinline__ void write(bf16 *out, int stride, int n_columns, Pair pair) const
    {
        unrolled<N_PIECES / 8>([&](int panel) {
            unrolled<4>([&](int i) {
                int piece = panel * 8 + 2 * i;
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                                 shared_address(lines()) + piece_offset(lane % 16, 2 * i + lane / 16)),
                             "r"(pair(piece, 0)), "r"(pair(piece, 1)), "r"(pair(piece + 1, 0)),
                             "r"(pair(piece + 1, 1))
                             : "memory");
            });
            send_lines(out + panel * LINE_ITEMS, stride * sizeof(bf16), (n_columns - panel * LINE_ITEMS) * 2);
        });
    }

    __device__ uint32_t activated_pair(int piece, int side) const
    {
        const float *gates = totals[piece] + 2 * side, *ups = totals[HALF_PIECES + piece] + 2 * side;
        return pack_bf16(activate(gates[0], ups[0], job.p.op.activation),
                         activate(gates[1], ups[1], job.p.op.activation));
    }

    __device__ __forceinline__ void write_codes(const coded_rows &to, int column) const
    {
        unrolled<2>([&](int side) {
            uint32_t pairs[HALF_PIECES];
            float largest = 0;
            unrolled<HALF_PIECES>([&](int piece) {
                largest = largest_of(pairs[piece] = activated_pair(piece, side), largest);
            });
            float scale = coded_rows_scale(warp_max<4>(largest));
            int line = side * 8 + lane / 4, row = __shfl_sync(ALL_LANES, own_row, line);
            unrolled<HALF_PIECES>([&](int piece) {
                *reinterpret_cast<uint16_t *>(lines() + piece_offset(line, piece / 2) + piece % 2 * 8 +
                                              lane % 4 * 2) = code_pair(pairs[piece], scale);
            });
            if (row >= 0 && lane % 4 == 0)
                scale_at(to, row, column) = scale;
        });
        send_lines(to.codes + column, to.stride, LINE_BYTES);
    }

    __device__ __forceinline__ void compute(const product_tile &tile)
    {
        const product &p = job.p;
        if (agreed(tile.rows.n_rows) <= warp / 4 * (WIDE_ROWS / 2)) {
            for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
                ring.await_stage(false);
                ring.free(ring.index);
            }
            return;
        }
        int slot = warp * WARP_ROWS + lane % WARP_ROWS, width = p.weights.n_out >> halving(p);
        int column = tile.across * (CHANNELS >> halving(p));
        own_row = slot < tile.rows.n_rows ? output_row(p, tile.rows, slot) : -1;
        if constexpr (TYPE == DTYPE_BF16)
            multiply_bf16();
        else
            multiply_fp8();
        if (p.layout.row_scales || p.groups.biases)
            finish(tile);
        if constexpr (HALVES == 2) {
            if (p.op.coded_activated.codes)
                return write_codes(p.op.coded_activated, column);
            if (p.op.activated)
                return write<HALF_PIECES>(p.op.activated + column, width, width - column,
                                          [&](int piece, int side) { return activated_pair(piece, side); });
        }
        write<PIECES>((bf16 *)p.op.out + head_of(p, tile.rows) * p.op.out_step + column, p.op.out_stride,
                      width - column, [&](int piece, int side) {
                          return pack_bf16(totals[piece][2 * side], totals[piece][2 * side + 1]);
                      });
    }
};

template <dtype TYPE, int HALVES>
static __global__ void __launch_bounds__(wide_shape<TYPE>::THREADS, 1)
    wide_kernel(const __grid_constant__ staged_product job)
{
    if constexpr (HAS_WARP_GROUPS)
        run_stages<wide_shape<TYPE>>(job, [&](stage_ring ring) {
            wide_sums<TYPE, HALVES> sums = {job, ring};
            each_tile<wide_shape<TYPE>>(job, ring, [&](const product_tile &tile) { sums.compute(tile); });
        });
}

/* Each half of a tile has one scale. */
bool wide_takes(const matrix &m, bool gated)
{
    return rows_in_line(m.format.element) == 2 ||
           (!m.has_offset_blocks && (!gated || m.n_out % WIDE_CHANNELS == 0));
}

template <dtype TYPE, int HALVES = 2> static void launch_type(const product &p, cudaStream_t stream)
{
    using S = wide_shape<TYPE>;
    stage_plan plan = plan_stages<S>(p, HALVES * HALF_CHANNELS, WHOLE_SHARED_BYTES, OUTPUT_BYTES);
    launch(wide_kernel<TYPE, HALVES>, MIN(plan.n_tiles, cuda_attribute(cudaDevAttrMultiProcessorCount)),
           S::THREADS, WHOLE_SHARED_BYTES, stream, describe_stages<S>(p, plan));
}

void launch_wide(const product &p, cudaStream_t stream)
{
    (p.weights.format.element == DTYPE_BF16 ? launch_type<DTYPE_BF16> : launch_type<DTYPE_E4M3>)(p, stream);
}

void launch_half_wide(const product &p, cudaStream_t stream)
{
    launch_type<DTYPE_E4M3, 1>(p, stream);
}
