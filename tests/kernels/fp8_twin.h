/* The plain reader of FP8 rows. */
#pragma once

#include "backend/fp8_row.h"

static inline float fp8_channel(const fp8_row *f, const char *row, int column)
{
    return e4m3_to_float((e4m3)row[fp8_row_code_at(f, column)]) *
           dtype_read(row + f->scales_at, DTYPE_F32, column / f->group_width);
}

/* Of a row of either type. */
static inline double row_channel(const fp8_row *f, const char *row, int column)
{
    return column < f->n_coded ? fp8_channel(f, row, column)
                               : dtype_read(row + f->plain_at, DTYPE_BF16, column - f->n_coded);
}
