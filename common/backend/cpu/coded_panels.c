#include "backend/cpu/coded_panels.h"

#include "base/macros.h"

enum { SECOND_INPUT = 2 }; /* bytes after the first */

static uint8_t *block_at(const coded_row *to, int index)
{
    return to->panel + index * coded_block_bytes(to->type, to->width);
}

static void write_e4m3(uint8_t *line, size_t line_bytes, const uint8_t *codes, int n)
{
    for (int i = 0; i < n; i += 2, line += line_bytes) {
        line[0] = codes[i];
        line[SECOND_INPUT] = i + 1 < n ? codes[i + 1] : 0;
    }
}

static void write_e2m1(uint8_t *line, size_t line_bytes, const uint8_t *codes, int n)
{
    for (int i = 0; i < n; i += 2, line += line_bytes) {
        uint8_t first = codes[i], next = i + 1 < n ? codes[i + 1] : 0;
        line[0] = (first & 0x0f) | next << 4;
        line[SECOND_INPUT] = first >> 4 | (next & 0xf0);
    }
}

void coded_row_write(const coded_row *to, const uint8_t *codes, int n_cols)
{
    int n_bytes = (int)dtype_bytes(to->type, n_cols),
        step = (int)dtype_bytes(to->type, scale_block_cols(to->type));
    size_t half = to->width / 2,
           first = coded_scale_bytes(to->type, to->width) + to->row % half * 4 + to->row / half;
    for (int at = 0; at < n_bytes; at += step)
        (to->type == DTYPE_E4M3 ? write_e4m3 : write_e2m1)(block_at(to, at / step) + first, 4 * half,
                                                           codes + at, MIN(step, n_bytes - at));
}

void coded_row_set_scale(const coded_row *to, int index, float scale)
{
    if (kept_scale_type(to->type) == DTYPE_F32)
        memcpy(block_at(to, index) + to->row * sizeof scale, &scale, sizeof scale);
    else
        block_at(to, index)[to->row] = (uint8_t)(float_to_bits(scale) >> 23);
}
