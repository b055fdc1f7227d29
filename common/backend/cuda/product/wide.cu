/* Hopper's products for many rows, in tiles of 128 rows by 256 channels. Two warp groups have half of the
 * rows each, so one thread holds a gate and its partner, and four hold a whole block of what they activate.
 * Where those are too few to fill the GPU, FP8 products that activate nothing take tiles of half the
 * channels.
 */
#include "backend/cuda/product/stages.cuh"

constexpr int HALF_CHANNELS = WIDE_CHANNELS / 2, HALF_PIECES = HALF_CHANNELS / 8, WARP_ROWS = 16;

/* A warp's output leaves through panels of its own. With two, it fills one while the copy engine sends the
 * other. Widened weights leave room for only one. */
template <dtype TYPE> constexpr int OUTPUT_PANELS = TYPE == DTYPE_E2M1 ? 1 : 2;
template <dtype TYPE> constexpr int OUTPUT_BYTES = (WIDE_ROWS * LINE_BYTES) * OUTPUT_PANELS<TYPE>;

template <dtype TYPE>
using wide_shape =
    stage_shape<TYPE, TYPE == DTYPE_E2M1 ? DTYPE_E4M3 : TYPE, WIDE_ROWS, 1, 2, false, TYPE == DTYPE_E2M1>;

/* FP4 weights become FP8 here, half a stage at a time. A warp group of its own does that, since those that
 * multiply would be bound by how fast a warp issues instructions. This lies after the output's lines. */
struct alignas(1024) widened_weights {
    static constexpr int SLOTS = 4;
    char halves[SLOTS][HALF_CHANNELS * LINE_BYTES];
    tile_queue<SLOTS> queue;

    DEVICE widened_weights &of(const stage_ring &ring)
    {
        return *reinterpret_cast<widened_weights *>(ring.memory + ring.plan.extra_at +
                                                    OUTPUT_BYTES<DTYPE_E2M1>);
    }

    /* The nth of the block's halves. */
    __device__ void fill(unsigned n, const stage_ring &ring, int half)
    {
        constexpr int UNIT = unit_bytes(DTYPE_E2M1);
        unsigned channel = threadIdx.x % GROUP_THREADS;
        uint32_t lifts = read_lifts(ring.scales() + half * HALF_PIECES * UNIT, UNIT, channel);
        queue.await_room(n);
        widen_e2m1_line(halves[n % SLOTS], ring.stage() + half * HALF_CHANNELS / 2 * LINE_BYTES, lifts,
                        channel);
        publish_to_groups();
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            queue.filled[n % SLOTS].arrive();
    }
};

/* Of the stage that a ring is at, among all that the block has had. */
[[maybe_unused]] DEVICE unsigned count_halves(const stage_ring &ring)
{
    return 2 * (ring.round * ring.plan.n_stages + ring.index);
}

struct output_rows {
    bf16 *first;
    int width, stride;
};

static __host__ __device__ output_rows output_of(const product &p)
{
    int n_out = p.weights.n_out;
    return p.op.activated ? output_rows{p.op.activated, n_out / 2, n_out / 2}
                          : output_rows{(bf16 *)p.op.out, n_out, p.op.out_stride};
}

template <dtype TYPE, int HALVES> struct wide_sums {
    static constexpr int CHANNELS = HALVES * HALF_CHANNELS, PIECES = HALVES * HALF_PIECES;
    static constexpr bool WIDENS = wide_shape<TYPE>::WIDENS;
    const staged_product &job;
    const CUtensorMap &outputs;
    stage_ring ring;
    int warp = warp_index() - GROUP_THREADS / WARP, lane = threadIdx.x % WARP;
    int own_row; /* where the warp's row lane % 16 goes, or -1 */
    float totals[PIECES][4];

    __device__ auto input_steps() const
    {
        return steps_of(shared_address(ring.stage()) +
                        (CHANNELS / rows_in_line(TYPE) + warp / 4 * WIDE_ROWS / 2) * LINE_BYTES);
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

    /* Waits for them, if they are being widened. */
    __device__ const char *take_weights(int half) const
    {
        if constexpr (!WIDENS)
            return ring.stage() + half * HALF_CHANNELS * LINE_BYTES;
        unsigned n = count_halves(ring) + half;
        widened_weights::of(ring).queue.await_tile(n);
        return widened_weights::of(ring).halves[n % widened_weights::SLOTS];
    }

    __device__ void free_weights(int half) const
    {
        if (half == HALVES - 1)
            ring.free(ring.index);
        if constexpr (WIDENS)
            widened_weights::of(ring).queue.free(count_halves(ring) + half);
    }

    /* While one warp group promotes, the other has the tensor cores. */
    __device__ __forceinline__ void multiply_fp8()
    {
        float sums[HALF_PIECES][4];
        unrolled<PIECES, 4>([&](int piece, int i) { totals[piece][i] = 0; });
        for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
            await_stage();
            auto weight_scales = reinterpret_cast<const float *>(ring.scales());
            const float *row_scales =
                reinterpret_cast<const float *>(ring.scales() + CHANNELS / GROUP_ROWS * unit_bytes(TYPE)) +
                warp * WARP_ROWS + lane / 4;
            unrolled<HALVES>([&](int half) {
                auto weights = steps_of(shared_address(take_weights(half)));
                group_begin();
                group_line<DTYPE_E4M3, false>(sums, input_steps(), weights);
                group_end_batch();
                float scale = WIDENS ? 1 : weight_scales[half * HALF_PIECES];
                float2 across = {row_scales[0] * scale, row_scales[8] * scale};
                group_wait();
                pin(sums);
                free_weights(half);
                unrolled<HALF_PIECES>([&](int piece) {
                    promote(totals[half * HALF_PIECES + piece], sums[piece], across, {1, 1});
                });
                pin(totals);
            });
        }
    }

    /* The channels' scales and then their biases wait in the warp's lines, since registers are full. */
    __device__ __forceinline__ void fetch_finishes(const product_tile &tile) const
    {
        const product &p = job.p;
        int row = max(weight_row(p, tile, lane * 8), 0);
        await_lines();
        unrolled<2, 2>([&](int kind, int i) {
            const float *terms = kind ? p.groups.biases : p.layout.row_scales;
            float usual = kind ? -0.0f : 1,
                  *to = reinterpret_cast<float *>(lines()) + kind * WIDE_CHANNELS + lane * 8 + 4 * i;
            if (terms)
                copy_async(shared_address(to), terms + row + 4 * i);
            else
                *reinterpret_cast<float4 *>(to) = {usual, usual, usual, usual};
        });
        copy_commit();
    }

    __device__ __forceinline__ void finish()
    {
        auto terms = reinterpret_cast<const float2 *>(lines()) + lane % 4;
        copy_wait<0>();
        __syncwarp();
        unrolled<PIECES>([&](int piece) {
            float2 scales = terms[piece * 4], biases = terms[WIDE_CHANNELS / 2 + piece * 4];
            channel_finish columns[] = {{scales.x, biases.x}, {scales.y, biases.y}};
            unrolled<4>([&](int i) { totals[piece][i] = columns[i % 2](totals[piece][i]); });
        });
        __syncwarp();
    }

    __device__ char *lines(int panel = 0) const
    {
        constexpr int PANELS = OUTPUT_PANELS<TYPE>;
        return ring.memory + job.plan.extra_at + (warp * PANELS + panel % PANELS) * WARP_ROWS * LINE_BYTES;
    }

    /* Those of the next panel. */
    __device__ void await_lines() const
    {
        store_wait<OUTPUT_PANELS<TYPE> - 1>();
        __syncwarp();
    }

    /* The first `n_bytes` of each of the warp's lines leave shared memory. */
    __device__ __forceinline__ void send_lines(int panel, void *out, int64_t row_bytes, int n_bytes) const
    {
        __syncwarp();
        unrolled<4>([&](int i) {
            int line = 4 * i + lane / 8, row = __shfl_sync(ALL_LANES, own_row, line);
            if (row >= 0 && lane % 8 * 16 < n_bytes)
                reinterpret_cast<uint4 *>((char *)out + row * row_bytes)[lane % 8] =
                    *reinterpret_cast<const uint4 *>(lines(panel) + piece_offset(line, lane % 8));
        });
        __syncwarp();
    }

    /* `pair(piece, side)` gives two BF16 values of the lane's upper or lower row. The copy engine takes a
     * whole run of rows, so that the warp can go on to its next tile. */
    template <int N_PIECES, typename Pair>
    __device__ __forceinline__ void write(const product_tile &tile, int column, Pair pair) const
    {
        const product &p = job.p;
        output_rows out = output_of(p);
        int head = head_of(p, tile.rows);
        bool is_run =
            OUTPUT_PANELS<TYPE> > 1 && !p.groups.out_rows && tile.rows.n_rows >= (warp + 1) * WARP_ROWS;
        unrolled<N_PIECES / 8>([&](int panel) {
            await_lines();
            unrolled<4>([&](int i) {
                int piece = panel * 8 + 2 * i;
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                                 shared_address(lines(panel)) + piece_offset(lane % 16, 2 * i + lane / 16)),
                             "r"(pair(piece, 0)), "r"(pair(piece, 1)), "r"(pair(piece + 1, 0)),
                             "r"(pair(piece + 1, 1))
                             : "memory");
            });
            int first = column + panel * LINE_ITEMS;
            if (is_run) {
                publish_to_groups();
                __syncwarp();
                if (lane == 0)
                    store_box(outputs, first, own_row, head, lines(panel));
            } else {
                send_lines(panel, out.first + head * p.op.out_step + first, out.stride * sizeof(bf16),
                           (out.width - first) * 2);
            }
            store_commit();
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
        send_lines(0, to.codes + column, to.stride, LINE_BYTES);
    }

    __device__ __forceinline__ void compute(const product_tile &tile)
    {
        const product &p = job.p;
        if (agreed(tile.rows.n_rows) <= warp / 4 * (WIDE_ROWS / 2)) {
            for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
                ring.await_stage(false);
                unrolled<HALVES>([&](int half) { take_weights(half), free_weights(half); });
            }
            return;
        }
        int slot = warp * WARP_ROWS + lane % WARP_ROWS;
        int column = tile.across * (CHANNELS >> halving(p));
        own_row = slot < tile.rows.n_rows ? output_row(p, tile.rows, slot) : -1;
        bool finishes = p.layout.row_scales || p.groups.biases;
        if (finishes)
            fetch_finishes(tile);
        if constexpr (TYPE == DTYPE_BF16)
            multiply_bf16();
        else
            multiply_fp8();
        if (finishes)
            finish();
        if constexpr (HALVES == 2) {
            if (p.op.coded_activated.codes)
                return write_codes(p.op.coded_activated, column);
            if (p.op.activated)
                return write<HALF_PIECES>(tile, column,
                                          [&](int piece, int side) { return activated_pair(piece, side); });
        }
        write<PIECES>(tile, column, [&](int piece, int side) {
            return pack_bf16(totals[piece][2 * side], totals[piece][2 * side + 1]);
        });
    }
};

template <dtype TYPE, int HALVES>
static __global__ void __launch_bounds__(wide_shape<TYPE>::THREADS, 1)
    wide_kernel(const __grid_constant__ staged_product job, const __grid_constant__ CUtensorMap outputs)
{
    using S = wide_shape<TYPE>;
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char staged_memory[];
        if (S::WIDENS && threadIdx.x == 0)
            widened_weights::of({job.plan, staged_memory}).queue.open(GROUP_THREADS / WARP);
        auto multiply = [&](stage_ring ring) {
            wide_sums<TYPE, HALVES> sums = {job, outputs, ring};
            each_tile<S>(job, ring, [&](const product_tile &tile) { sums.compute(tile); });
            store_wait<0>();
        };
        run_stages<S>(job, multiply, [&](stage_ring ring) {
            each_tile<S>(job, ring, [&](const product_tile &) {
                for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
                    ring.await_stage(false);
                    unrolled<HALVES>([&](int half) {
                        widened_weights::of(ring).fill(count_halves(ring) + half, ring, half);
                    });
                }
            });
        });
    }
}

/* Each half of a tile has one scale, and what it activates is whole blocks. */
bool wide_takes(const matrix &m, bool gated)
{
    return !m.has_offset_blocks && (!gated || m.n_out % WIDE_CHANNELS == 0);
}

/* [head, row, column] */
static CUtensorMap describe_outputs(const product &p)
{
    output_rows out = output_of(p);
    cuuint64_t n_heads = count_heads(p), sizes[] = {(cuuint64_t)out.width, INT32_MAX, n_heads};
    cuuint64_t strides[] = {out.stride * sizeof(bf16),
                            (n_heads > 1 ? p.op.out_step : out.stride) * sizeof(bf16)};
    cuuint32_t box[] = {LINE_ITEMS, WARP_ROWS, 1};
    return describe_tensor(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, out.first, sizes, strides, box);
}

template <dtype TYPE, int HALVES = 2> static void launch_type(const product &p, cudaStream_t stream)
{
    using S = wide_shape<TYPE>;
    stage_plan plan = plan_stages<S>(p, HALVES * HALF_CHANNELS, WHOLE_SHARED_BYTES,
                                     OUTPUT_BYTES<TYPE> + (S::WIDENS ? sizeof(widened_weights) : 0));
    launch(wide_kernel<TYPE, HALVES>, MIN(plan.n_tiles, cuda_attribute(cudaDevAttrMultiProcessorCount)),
           S::THREADS, WHOLE_SHARED_BYTES, stream, describe_stages<S>(p, plan), describe_outputs(p));
}

void launch_wide(const product &p, cudaStream_t stream)
{
    dtype type = p.weights.format.element;
    (type == DTYPE_BF16   ? launch_type<DTYPE_BF16>
     : type == DTYPE_E4M3 ? launch_type<DTYPE_E4M3>
                          : launch_type<DTYPE_E2M1>)(p, stream);
}

void launch_half_wide(const product &p, cudaStream_t stream)
{
    launch_type<DTYPE_E4M3, 1>(p, stream);
}
