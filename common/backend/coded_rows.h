/* Activations in FP8, as products with coded weights take them on a backend that `codes_rows`.
 *
 * Each block of 128 channels in a row has one scale, which its own largest value decides. A code is the value
 * times the F32 inverse of that scale, rounded. Codes are made from the row's BF16 values, so it does not
 * matter which kernel makes them. */
#pragma once

#include "base/e4m3.h"

/* Room for the codes of some BF16 rows; all zeros if there is none. An operation that is given this beside
 * its output fills it in the same pass, which spares the next product a pass of its own. */
typedef struct {
    e4m3 *codes;   /* [max_rows, stride] */
    float *scales; /* [stride / E4M3_BLOCK, max_rows] */
    int stride, max_rows;
} coded_rows;

/* It codes `largest` exactly, which a power of two would not, and a block with an outlier is little else. The
 * floor keeps its product with a weight's scale in range. */
PORTABLE float coded_rows_scale(float largest)
{
    return (largest > 0x1p-50f ? largest : 0x1p-50f) * (1.0f / 448);
}

/* The same memory from row `first` on. */
PORTABLE coded_rows coded_rows_from(coded_rows rows, size_t first)
{
    if (rows.codes) {
        rows.codes += first * rows.stride;
        rows.scales += first;
    }
    return rows;
}
