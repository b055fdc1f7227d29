/* Writes what a block of GQA decode attention has found. Where a group has several parts, the last of its
 * blocks to finish carry the fold of splits.cuh through them, so no kernel need follow. */
#pragma once

#include "backend/cuda/attention/grouped.cuh"
#include "backend/cuda/attention/outputs.cuh"

constexpr int FEW_PARTS = 12;

template <typename Shape> struct grouped_writer : grouped_work {
    using softmax_type = grouped_softmax<Shape>;
    using totals_type = float[Shape::ROWS][Shape::DIM + 4];
    static constexpr int SLABS = CEIL_DIV(Shape::DIM, SLAB_COLUMNS);
    static_assert(sizeof(totals_type) <= Shape::STAGES * Shape::STAGE_BYTES);

    char *stages; /* which hold the totals in the end */
    grouped_exchange<Shape> &exchange;
    int sum_items[Shape::BANDS][2], stats_items[Shape::BANDS]; /* of the softmax's rows */

    __device__ __forceinline__ void begin()
    {
        unrolled<Shape::BANDS>([&](int band) {
            stats_items[band] = item_of(softmax_type::row_of_stats(band));
            unrolled<2>([&](int i) { sum_items[band][i] = item_of(softmax_type::row_of_sum(band, i)); });
        });
    }

    __device__ __forceinline__ void write_part(const softmax_type &softmax, int part) const
    {
        unrolled<Shape::BANDS, 2>([&](int band, int i) {
            float *sums = p.part_sums + in_part(sum_items[band][i], part) * p.part_width;
            unrolled<softmax_type::VALUE_STEPS, 2>([&](int step, int half) {
                int column = softmax.column_of_sum(step, 2 * half);
                if (sum_items[band][i] >= 0 && column < p.part_width)
                    sums[column] = softmax.total_sums[band][step][2 * half + i];
            });
            if (i == 0 && stats_items[band] >= 0 && threadIdx.x % softmax_type::ROW_THREADS == 0)
                p.part_stats[in_part(stats_items[band], part)] = softmax.total_stats[band];
        });
    }

    /* Returns this block's place among the last `n_mergers` to arrive, which wait for all, or else a negative
     * number. Fewer than half of the spare blocks ever wait, so the others always find room to run. */
    __device__ __forceinline__ int arrive_with_parts(int n_blocks, int n_mergers) const
    {
        __syncthreads();
        if (threadIdx.x == 0) {
            unsigned *count = p.n_arrived + work.group * p.portion_blocks + blockIdx.x % p.portion_blocks;
            unsigned last = n_blocks + n_mergers - 2, seen; /* Each waiter counts again as it leaves. */
            asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                         : "=r"(seen)
                         : "l"(count), "r"(last)
                         : "memory");
            int ticket = exchange.ticket = (int)seen - (n_blocks - n_mergers);
            if (ticket >= 0 && ticket < n_mergers - 1) {
                while (seen < n_blocks)
                    seen = load_acquiring(count);
                atomicInc(count, last);
            }
        }
        __syncthreads();
        return exchange.ticket;
    }

    __device__ totals_type &totals() const
    {
        return *reinterpret_cast<totals_type *>(stages);
    }

    template <int COLUMNS, int BATCH> __device__ __forceinline__ void merge(int row, int first_column) const
    {
        int column = first_column + threadIdx.x % WARP * COLUMNS;
        folded_parts<COLUMNS> total = fold_parts<COLUMNS, BATCH>(p, item_of(row), column, n_parts());
        if (column < Shape::DIM)
            *reinterpret_cast<run<float, COLUMNS> *>(&totals()[row][column]) = total.sums;
        if (column % SLAB_COLUMNS == 0)
            exchange.factors[row][column / SLAB_COLUMNS] = output_factor(p.op, head_of(row), total.stats);
    }

    /* Eight lanes take each slab from `first` on, `apart` apart. */
    __device__ __forceinline__ void write_outputs(int first, int apart) const
    {
        constexpr int LINES = MIN(Shape::DIM, SLAB_COLUMNS) / LINE_ITEMS;
        __syncthreads();
#pragma unroll 1
        for (unsigned slab = first + threadIdx.x / LINE_LANES * apart;
             __any_sync(ALL_LANES, slab < n_rows * SLABS); slab += BLOCK_THREADS / LINE_LANES * apart) {
            bool present = slab < n_rows * SLABS;
            int own = present ? slab : first, row = own / SLABS;
            output_lines<1, LINES> lines = {own % SLABS * SLAB_COLUMNS + (int)(threadIdx.x % LINE_LANES) * 8};
            float inverse = exchange.factors[row][own % SLABS];
            unrolled<LINES>([&](int line) {
                float x[8];
                load8(x, &totals()[row][lines.column + line * LINE_ITEMS]);
                lines.bits[0][line] = {output_pair(x[0], x[1], inverse), output_pair(x[2], x[3], inverse),
                                       output_pair(x[4], x[5], inverse), output_pair(x[6], x[7], inverse)};
            });
            store_heads<1>(p.op, {{present, token_of(row), head_of(row)}}, lines);
        }
    }

    /* The output comes from the block's own total, or from the group's parts. Many parts are shared out among
     * blocks by slabs of a row's columns, and among their warps more finely. */
    __device__ __forceinline__ void finish(const softmax_type &softmax) const
    {
        int n_slabs = n_rows * SLABS, n_mergers = 1, place = 0, warp = warp_index();
        if (n_parts() == 1) {
            unrolled<Shape::BANDS, softmax_type::VALUE_STEPS>([&](int band, int step) {
                unrolled<4>([&](int i) {
                    totals()[softmax.row_of_sum(band, i)][softmax.column_of_sum(step, i)] =
                        softmax.total_sums[band][step][i];
                });
                if (int slab = threadIdx.x % softmax_type::ROW_THREADS; step == 0 && slab < SLABS)
                    exchange.factors[softmax.row_of_stats(band)][slab] =
                        output_factor(p.op, head_of(softmax.row_of_stats(band)), softmax.total_stats[band]);
            });
        } else {
            int n_blocks = min(work.count, work.n_splits);
            bool is_fine = n_parts() > FEW_PARTS && n_blocks >= n_slabs;
            n_mergers = min(n_blocks / 2, is_fine ? n_slabs : CEIL_DIV(n_slabs, BLOCK_WARPS));
            if ((place = arrive_with_parts(n_blocks, n_mergers)) < 0)
                return;
            for (int slab = place; is_fine && slab < n_slabs; slab += n_mergers)
                merge<1, WARP>(slab / SLABS, slab % SLABS * SLAB_COLUMNS + warp * WARP);
            for (int slab = place + warp * n_mergers; !is_fine && slab < n_slabs;
                 slab += BLOCK_WARPS * n_mergers)
                merge<4, FEW_PARTS>(slab / SLABS, slab % SLABS * SLAB_COLUMNS);
        }
        write_outputs(place, n_mergers);
    }
};
