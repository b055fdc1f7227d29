/* The last stage of attention: its heads are gated, stored, and quantised for the product that follows. */
#pragma once

#include "backend/cuda/runtime/coding.cuh"
#include "backend/cuda/runtime/warp_groups.cuh"

/* Eight lanes hold up to 128 columns of a row: each has eight columns of each line. */
constexpr int LINE_LANES = LINE_ITEMS / 8;

template <int ROWS, int LINES> struct output_lines {
    static_assert(LINES * LINE_ITEMS <= E4M3_BLOCK);
    int column; /* this lane's first */
    uint4 bits[ROWS][LINES];

    /* `target(i)` is where row i begins, or null. */
    template <typename Target> __device__ __forceinline__ void store(int width, Target target) const
    {
        unrolled<ROWS>([&](int i) {
            bf16 *to = target(i);
            unrolled<LINES>([&](int line) {
                if (to && column + line * LINE_ITEMS < width)
                    *reinterpret_cast<uint4 *>(to + column + line * LINE_ITEMS) = bits[i][line];
            });
        });
    }
};

DEVICE uint32_t gated_pair(uint32_t pair, uint32_t gates)
{
    float2 x = unpack_bf16(pair), gate = unpack_bf16(gates);
    uint32_t gated = pack_bf16(__fdividef(x.x, 1 + __expf(-gate.x)), __fdividef(x.y, 1 + __expf(-gate.y)));
    return pair == 0 ? 0 : gated; /* The gates of padding rows may be NaN. */
}

/* A head of one of the batch's rows. */
struct output_place {
    bool present;
    int row, head;
};

template <int ROWS, int LINES>
DEVICE void apply_gates(const attention_op &op, const output_place (&places)[ROWS],
                        output_lines<ROWS, LINES> &lines)
{
    uint4 gates[ROWS][LINES] = {};
    unrolled<ROWS, LINES>([&](int i, int line) {
        if (int column = lines.column + line * LINE_ITEMS; places[i].present && column < op.v_dim)
            gates[i][line] = *reinterpret_cast<const uint4 *>(
                op.gates + (int64_t)places[i].row * op.q_stride + places[i].head * op.v_dim + column);
    });
    unrolled<ROWS, LINES>([&](int i, int line) {
        uint4 &x = lines.bits[i][line], gate = gates[i][line];
        x = {gated_pair(x.x, gate.x), gated_pair(x.y, gate.y), gated_pair(x.z, gate.z),
             gated_pair(x.w, gate.w)};
    });
}

template <int LINES>
DEVICE void store_codes(const attention_op &op, output_place place, int column, const uint4 (&bits)[LINES])
{
    float largest = 0;
    for (uint4 x : bits)
        largest = largest_of(x.x, largest_of(x.y, largest_of(x.z, largest_of(x.w, largest))));
    float scale = coded_rows_scale(warp_max<LINE_LANES>(largest));
    if (!place.present || column >= op.v_dim)
        return;
    column += place.head * op.v_dim;
    e4m3 *codes = op.coded.codes + (int64_t)place.row * op.coded.stride + column;
    unrolled<LINES>([&](int line) {
        uint4 x = bits[line];
        *reinterpret_cast<uint2 *>(codes +
                                   line * LINE_ITEMS) = {code_pair(x.x, scale) | code_pair(x.y, scale) << 16,
                                                         code_pair(x.z, scale) | code_pair(x.w, scale) << 16};
    });
    if (column % E4M3_BLOCK == 0)
        scale_at(op.coded, place.row, column) = scale;
}

/* The whole warp takes part. */
template <int ROWS, int LINES>
DEVICE void store_heads(const attention_op &op, const output_place (&places)[ROWS],
                        output_lines<ROWS, LINES> &lines)
{
    if (op.gates)
        apply_gates(op, places, lines);
    lines.store(op.v_dim, [&](int i) {
        return places[i].present ? op.out + ((size_t)places[i].row * op.n_heads + places[i].head) * op.v_dim
                                 : nullptr;
    });
    if (LINES * LINE_ITEMS == E4M3_BLOCK && op.coded.codes)
        unrolled<ROWS>([&](int i) { store_codes(op, places[i], lines.column, lines.bits[i]); });
}
