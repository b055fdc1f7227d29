/* Brings FP8 rows into a BF16 tile, with no memory and no barrier beyond what BF16 rows take.
 *
 * Sixteen codes widen to 32 bytes of the tile. A thread copies the codes into the first half of those, and
 * their scale into the second; once its own copies have landed, it overwrites both with the values. */
#pragma once

#include "backend/cuda/attention/tiles.cuh"

/* Two codes of a word, which SELECTOR extends to 16 bits with their signs, in BF16. The code for NaN gives a
 * number, so the bytes that pad a group do no harm where the other operand is zero. */
template <int SELECTOR> DEVICE uint32_t unscaled_pair(uint32_t codes)
{
    constexpr uint32_t REBIAS = 0x7b807b80; /* 2^120 also normalises subnormals */
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(SELECTOR));
    return fma_bf16((pair << 4) & 0x87f087f0, REBIAS, BF16_MINUS_ZEROS);
}

/* The same times a pair of BF16 scales. */
template <int SELECTOR> DEVICE uint32_t decode_pair(uint32_t codes, uint32_t scales)
{
    return fma_bf16(unscaled_pair<SELECTOR>(codes), scales, BF16_MINUS_ZEROS);
}

DEVICE uint4 decode_eight(uint32_t low, uint32_t high, uint32_t scales)
{
    constexpr int FIRST = 0x9180, SECOND = 0xb3a2;
    return {decode_pair<FIRST>(low, scales), decode_pair<SECOND>(low, scales),
            decode_pair<FIRST>(high, scales), decode_pair<SECOND>(high, scales)};
}

/* An F32 scale, as the pair that those take. */
DEVICE uint32_t scale_pair(uint32_t bits)
{
    return (bits & 0xffff0000) | bits >> 16;
}

/* Replaces the sixteen codes in `first` by their values, half of which go to `second`. */
DEVICE void widen_codes(char *first, char *second, uint32_t scales)
{
    uint4 codes = *reinterpret_cast<const uint4 *>(first);
    *reinterpret_cast<uint4 *>(first) = decode_eight(codes.x, codes.y, scales);
    *reinterpret_cast<uint4 *>(second) = decode_eight(codes.z, codes.w, scales);
}

/* Adjacent coded channels of each row: part of the latent. */
struct coded_columns {
    int codes_at, width, first_group, last_group;

    DEVICE coded_columns latent(const fp8_row &f, int first)
    {
        return {first, f.n_coded - first, first / FP8_LATENT_GROUP, (f.n_coded - 1) / FP8_LATENT_GROUP};
    }

    __device__ unsigned group_of(int column) const
    {
        return min(first_group + column / FP8_LATENT_GROUP, last_group);
    }
};

/* ROWS rows of COLUMNS columns of a tile. Four threads share a row, so that eight cover all the banks. */
template <int ROWS, int COLUMNS, int THREADS> struct coded_part {
    static constexpr int THREAD_CODES = 16, ROW_THREADS = 4, STEP = ROW_THREADS * THREAD_CODES;
    static constexpr int ROWS_AT_ONCE = MIN(ROWS, THREADS / ROW_THREADS);
    static constexpr int TEAM_THREADS = ROWS_AT_ONCE * ROW_THREADS;
    static constexpr int TEAM_COLUMNS = COLUMNS / (THREADS / TEAM_THREADS); /* Spare threads go across. */
    static_assert(ROWS % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0 && THREADS % TEAM_THREADS == 0);
    static_assert(TEAM_COLUMNS == STEP || TEAM_COLUMNS % FP8_LATENT_GROUP == 0);

    /* Calls `visit(row, column, meets a new scale, first 16 bytes, second 16 bytes)` for this thread's codes.
     */
    template <typename Tile, typename Visit> DEVICE void walk(Tile tile, int first_column, Visit visit)
    {
        int row = threadIdx.x % TEAM_THREADS / ROW_THREADS;
        int column = threadIdx.x % ROW_THREADS * THREAD_CODES;
        if (TEAM_THREADS < THREADS)
            column += threadIdx.x / TEAM_THREADS * TEAM_COLUMNS;
        char *first = tile.at(row, first_column + column), *second = tile.at(row, first_column + column + 8);
        unrolled<ROWS / ROWS_AT_ONCE, TEAM_COLUMNS / STEP>([&](int i, int j) {
            int down = i * ROWS_AT_ONCE, across = j * STEP, offset = Tile::offset(down, across);
            visit(row + down, column + across, across % FP8_LATENT_GROUP == 0, first + offset,
                  second + offset);
        });
    }

    /* The whole block starts copying. Rows from `n_rows` on will become zeros. */
    template <typename Tile>
    DEVICE void fill(Tile tile, int first_column, const fp8_row &f, coded_columns columns, const void *rows,
                     int n_rows)
    {
        walk(tile, first_column, [&](int row, int column, bool new_scale, char *first, char *second) {
            const char *from = static_cast<const char *>(rows) + row * f.row_bytes;
            copy_async(shared_address(first), from + (columns.codes_at + column),
                       row < n_rows && column < columns.width);
            if (new_scale) /* with its three neighbours */
                copy_async(shared_address(second), from + (f.scales_at + columns.group_of(column) / 4 * 16),
                           row < n_rows);
        });
    }

    /* Between `copy_wait` and the barrier that follows it. */
    template <typename Tile> DEVICE void decode(Tile tile, int first_column, coded_columns columns)
    {
        uint32_t scales = 0;
        walk(tile, first_column, [&](int, int column, bool new_scale, char *first, char *second) {
            if (new_scale)
                scales = scale_pair(reinterpret_cast<const uint32_t *>(second)[columns.group_of(column) % 4]);
            widen_codes(first, second, scales);
        });
    }
};
