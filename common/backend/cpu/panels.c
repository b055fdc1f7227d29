#include "backend/cpu/panels.h"

typedef uint32_t four_pairs __attribute__((vector_size(16)));

enum { BLOCK_ROWS = 4, BLOCK_COLS = 8 };

static bf16 *row_start(const panels *p, int row)
{
    return panels_at(p, row / p->width) + 2 * (row % p->width);
}

static inline four_pairs load_pairs(const char *from)
{
    four_pairs pairs;
    memcpy(&pairs, from, sizeof pairs);
    return pairs;
}

static inline void store_pairs(bf16 *to, four_pairs pairs)
{
    memcpy(to, &pairs, sizeof pairs);
}

static inline void transpose_block(bf16 *to, size_t to_stride, const char *from, size_t from_bytes)
{
    four_pairs a = load_pairs(from), b = load_pairs(from + from_bytes);
    four_pairs c = load_pairs(from + 2 * from_bytes), d = load_pairs(from + 3 * from_bytes);
    four_pairs ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5),
               ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    four_pairs cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5),
               cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    store_pairs(to, __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5));
    store_pairs(to + to_stride, __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7));
    store_pairs(to + 2 * to_stride, __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5));
    store_pairs(to + 3 * to_stride, __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7));
}

void panels_write(const panels *p, int first_row, int n_rows, int first_col, int n_cols, const void *source,
                  size_t stride)
{
    size_t width = p->width, source_bytes = stride * sizeof(bf16);
    for (int row = 0; row < n_rows; row += BLOCK_ROWS) {
        bf16 *to = row_start(p, first_row + row) + first_col * width;
        const char *from = (const char *)source + row * source_bytes;
        for (int col = 0; col < n_cols; col += BLOCK_COLS)
            transpose_block(to + col * width, 2 * width, from + col * sizeof(bf16), source_bytes);
    }
}

void panels_read_row(const panels *p, int row, bf16 *out)
{
    const bf16 *from = row_start(p, row);
    for (size_t col = 0; col < (size_t)p->n_in; col += 2)
        memcpy(out + col, from + col * p->width, 2 * sizeof *out);
}
