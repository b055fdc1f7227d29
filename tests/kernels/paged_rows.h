/* Sequences whose pages hold compressed rows, for the tests of sparse attention. */
#pragma once

#include "tests/kernels/fp8_twin.h"
#include "tests/kernels/harness.h"

static inline void rig_needs_operation(bool present)
{
    if (!present) {
        print_message("skipped: this backend lacks the operation\n");
        skip();
    }
}

static inline void stored_row_set(const compressed_rows *form, char *row, const bf16 *channels)
{
    int n_coded = form->fp8.n_coded;
    if (n_coded)
        fp8_row_store(&form->fp8, row, 0, channels, n_coded);
    fp8_row_store(&form->fp8, row, n_coded, channels + n_coded, form->width - n_coded);
}

static inline double stored_row_at(const compressed_rows *form, const char *row, int column)
{
    return column < form->fp8.n_coded ? fp8_channel(&form->fp8, row, column)
                                      : dtype_read(row + fp8_row_plain_at(&form->fp8, column), DTYPE_BF16, 0);
}

/* The same places, with the lists on the device and the pool at `pool`. */
static inline row_places row_places_upload(rig *r, row_places at, int n_listed_pages, void *pool)
{
    at.pool = pool;
    at.positions = rig_upload(r, at.positions, at.n_rows * sizeof(int32_t));
    at.tables = rig_upload(r, at.tables, at.n_rows * sizeof(int32_t));
    at.pages = rig_upload(r, at.pages, n_listed_pages * sizeof(int32_t));
    return at;
}
