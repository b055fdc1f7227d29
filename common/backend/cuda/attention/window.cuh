/* Window attention as decode attention. Each row of the batch is a group whose positions are the places in
 * its list of keys. Prompt rows have lists of their own too, so they go the same way. The sink is the state
 * from which the fold starts. */
#pragma once

#include "backend/cuda/attention/splits.cuh"

static inline attention_op as_decode(const window_attention_op *op, int first_row, int n_rows)
{
    attention_op dense = {};
    dense.kv.row_width = dense.qk_dim = dense.v_dim = op->compressed.row_width;
    dense.kv.positions = op->at.positions + first_row;
    dense.q = dense.q_rope = op->q + (size_t)first_row * op->q_stride;
    dense.out = op->out + (size_t)first_row * op->n_heads * dense.v_dim;
    dense.n_rows = n_rows;
    dense.q_stride = op->q_stride;
    dense.n_heads = op->n_heads;
    dense.scale = op->scale;
    dense.group_rows = 1;
    return dense;
}

/* Lists are short and alike, so all get as many portions, and only while processors would stand idle. */
static inline void plan_window(decode_params &p, const window_attention_op *op, int first_row)
{
    bool is_bounded = op->chosen || !op->compressed.ratio;
    int n_splits = is_bounded ? splits_before(p.first_level, op->window + op->max_chosen) : p.max_parts;
    int room = p.n_resident_blocks / (p.n_groups * p.portion_blocks);
    p.n_spares = (MAX(1, MIN(MIN(room, n_splits), p.max_parts)) - 1) * p.n_groups;
    p.angles = op->angles + (size_t)first_row * 2 * op->n_pairs;
    p.n_pairs = op->n_pairs;
}

DEVICE int window_group(const decode_params &p)
{
    return blockIdx.x / p.portion_blocks % p.n_groups;
}

/* After `await_inputs`. */
DEVICE portion window_portion(const decode_params &p, const window_attention_op &op, int first_row)
{
    int group = window_group(p);
    return cut_portion(p, group, window_n_keys(&op, first_row + group),
                       blockIdx.x / p.portion_blocks / p.n_groups, 1 + p.n_spares / p.n_groups);
}

DEVICE float2 window_first_stats(const window_attention_op &op, const portion &work, int head)
{
    return work.first_split == 0 && work.length > 0 ? float2{op.sinks[head] * LOG2_E, 1} : float2{NO_PEAK, 0};
}
