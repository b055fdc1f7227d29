/* Hopper's products of four-bit weights by many rows, in tiles of 128 rows by 256 channels. Weights must be
 * the instruction's first operand, so a warp has 16 channels of each half of the tile, and with them a gate
 * and its partner. */
#include "backend/cuda/product/dequantizing_sums.cuh"

[[maybe_unused]] constexpr int HALF_CHANNELS = WIDE_CHANNELS / 2;

/* While one warp group widens and promotes, the other has the tensor cores. */
template <typename S, int N>
DEVICE void add_widened(float (&totals)[2][N][4], const staged_product &job, stage_ring &ring,
                        lane_channels own)
{
    uint32_t weights[LINE_STEPS][4];
    float sums[N][4];
    for (int step = 0; step < job.plan.n_steps; step++, ring.advance()) {
        ring.await_stage(job.p.groups.in_rows != nullptr);
        auto along =
            reinterpret_cast<const float2 *>(ring.scales() + WIDE_CHANNELS / GROUP_ROWS * S::UNIT_STRIDE) +
            threadIdx.x % 4;
        unrolled<2>([&](int half) {
            widen_e2m1(weights, ring.stage(), ring.scales(), S::UNIT_STRIDE,
                       {own.first + half * HALF_CHANNELS, own.apart});
            pin(weights);
            group_begin();
            group_line<DTYPE_E4M3, false>(
                sums, weights, steps_of(shared_address(ring.stage()) + HALF_CHANNELS * LINE_BYTES));
            group_finish();
            pin(sums);
            unrolled<N>([&](int n) { promote(totals[half][n], sums[n], {1, 1}, along[4 * n]); });
            pin(totals[half]);
        });
        ring.free(ring.index);
    }
}

/* Of the warp's 8 by 8 pairs. */
[[maybe_unused]] DEVICE uint32_t transposed(uint32_t pair)
{
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* For a tile of at most ROWS rows. Lanes take channels in an order that, transposed, leaves each with four
 * adjacent ones of one row. */
template <typename S, int ROWS>
DEVICE void compute_rows(const staged_product &job, stage_ring &ring, const product_tile &tile)
{
    constexpr int N = ROWS / 8;
    const product &p = job.p;
    int lane = threadIdx.x % WARP, of_warp = 16 * (warp_index() - GROUP_THREADS / WARP);
    lane_channels own = {of_warp + lane / 8 * 4 + lane / 4 % 2, 2};
    int fetched = max(weight_row(p, tile, threadIdx.x - GROUP_THREADS), 0);
    const float *finishing[] = {p.layout.row_scales, p.groups.biases};
    for (const float *terms : finishing)
        if (terms) /* There are no registers to hold them in meanwhile. */
            prefetch_line(terms + fetched);
    float totals[2][N][4] = {};
    if constexpr (S::CODED)
        add_widened<S>(totals, job, ring, own);
    else
        add_dequantized<S>(totals, job, ring, own, job.plan.n_steps);

    int out_rows[CEIL_DIV(ROWS, WARP)];
    unrolled<CEIL_DIV(ROWS, WARP)>([&](int i) {
        out_rows[i] = i * WARP + lane < tile.rows.n_rows ? output_row(p, tile.rows, i * WARP + lane) : -1;
    });
    lane_finish finishes[] = {{p, tile, own}, {p, tile, {own.first + HALF_CHANNELS, own.apart}}};
    auto total = [&](int half, int n, int i) { return finishes[half](totals[half][n], i); };
    int width = p.weights.n_out >> halving(p);
    auto write = [&](bf16 *out, int64_t stride, int column, auto item) {
        unrolled<N>([&](int n) {
            int row = __shfl_sync(ALL_LANES, out_rows[n / 4], n % 4 * 8 + lane / 4);
            uint2 four = {transposed(pack_bf16(item(n, 0), item(n, 1))),
                          transposed(pack_bf16(item(n, 2), item(n, 3)))};
            if (row >= 0 && column < width)
                *reinterpret_cast<uint2 *>(out + row * stride + column) = four;
        });
    };
    int column = tile.across * (WIDE_CHANNELS >> halving(p)) + of_warp + lane % 4 * 4;
    if (p.op.activated)
        write(p.op.activated, width, column,
              [&](int n, int i) { return activate(total(0, n, i), total(1, n, i), p.op.activation); });
    else
        unrolled<2>([&](int half) {
            write((bf16 *)p.op.out + head_of(p, tile.rows) * p.op.out_step, p.op.out_stride,
                  column + half * HALF_CHANNELS, [&](int n, int i) { return total(half, n, i); });
        });
}

/* An expert's last tile is seldom full, and a shorter instruction takes less time. */
template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    packed_kernel(const __grid_constant__ staged_product job)
{
    if constexpr (HAS_WARP_GROUPS)
        run_stages<S>(job, [&](stage_ring ring) {
            each_tile<S>(job, ring, [&](const product_tile &tile) {
                int n_rows = agreed(tile.rows.n_rows);
                if (n_rows <= 16)
                    compute_rows<S, 16>(job, ring, tile);
                else if (n_rows <= 32)
                    compute_rows<S, 32>(job, ring, tile);
                else if (n_rows <= 64)
                    compute_rows<S, 64>(job, ring, tile);
                else
                    compute_rows<S, WIDE_ROWS>(job, ring, tile);
            });
        });
}

template <dtype TYPE, dtype INPUT> static void launch_types(const product &p, cudaStream_t stream)
{
    using S = stage_shape<TYPE, INPUT, WIDE_ROWS, 1, 2>;
    stage_plan plan = plan_stages<S>(p, WIDE_CHANNELS, WHOLE_SHARED_BYTES, 0);
    launch(packed_kernel<S>, MIN(plan.n_tiles, cuda_attribute(cudaDevAttrMultiProcessorCount)), S::THREADS,
           WHOLE_SHARED_BYTES, stream, describe_stages<S>(p, plan));
}

void launch_wide_packed(const product &p, cudaStream_t stream)
{
    auto of_types = p.weights.format.element == DTYPE_U4 ? launch_types<DTYPE_U4, DTYPE_BF16>
                    : p.weights.format.fp8_inputs        ? launch_types<DTYPE_E2M1, DTYPE_E4M3>
                                                         : launch_types<DTYPE_E2M1, DTYPE_BF16>;
    of_types(p, stream);
}
