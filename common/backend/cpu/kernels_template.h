/* The body of a kernel set. The including file has completed vector.h, and defines:
 *
 *   KERNEL_SET, KERNEL_SET_NAME   the table's symbol, and its name for people
 *   SUM_REGISTERS                 how many vectors a tile of sums may take
 *   HAS_PAIR_PRODUCTS             if it has add_pair_products(), which multiplies BF16 pairs directly, and
 *                                 e2m1_values(), u4_values() and round_to_pairs(), which make them
 *
 * Otherwise it has e2m1_levels(), as kernels_four_bit.h describes them, and move_byte(). */
#pragma once

#include "backend/cpu/kernels_rows.h"

#include "backend/cpu/kernels_product.h"

#include "backend/cpu/kernels_four_bit.h"

#include "backend/cpu/kernels_coded.h"

#include "backend/cpu/kernels_attention.h"

#include "backend/cpu/kernels_recurrence.h"

const cpu_kernels KERNEL_SET = {
    .name = KERNEL_SET_NAME,
    .panel_width = PANEL_WIDTH,
    .staged_item_bytes = sizeof(staged_item),
    .stage = stage,
    .multiply = multiply,
    .multiply_coded = multiply_coded,
    .decode_group = decode_group,
    .pack_values = pack_values,
    .attend = attend,
    .emit = emit,
    .add_products = add_products,
    .silu = silu,
    .correct_matrix = correct_matrix,
    .widen = widen,
    .narrow = narrow,
    .dot = dot,
    .add_scaled = add_scaled,
    .rms_norm = rms_norm,
    .swiglu = swiglu,
    .soft_cap = soft_cap,
    .largest = largest,
    .shift_divide = shift_divide,
    .exponentiate = exponentiate,
    .sum_words = sum_words,
};
