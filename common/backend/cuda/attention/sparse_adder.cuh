/* The warp groups of sparse.cu that add up the weighted values, and write the results. */
#pragma once

#include "backend/cuda/attention/sparse_memory.cuh"
#include "backend/cuda/runtime/coding.cuh"

/* Lane i of four gets word i of each. */
DEVICE void transpose_in_fours(uint32_t (&words)[4])
{
    unrolled<2, 2>([&](int round, int i) {
        int apart = 1 << round, low = round ? i : 2 * i;
        bool is_upper = thread_now() & apart;
        uint32_t other = __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[low + apart], apart);
        words[low] = is_upper ? other : words[low];
        words[low + apart] = is_upper ? words[low + apart] : other;
    });
}

template <typename Shape> struct adder {
    static constexpr int COLUMNS = MAX_LATENT_RANK / 2, PARTS = 2, PART_COLUMNS = COLUMNS / PARTS,
                         PIECES = PART_COLUMNS / 8;

    const sparse_params &p;
    sparse_memory<Shape> &shared;
    float sums[PARTS][PIECES][4];

    DEVICE int first_column()
    {
        return thread_now() / GROUP_THREADS * COLUMNS;
    }

    __device__ float *sums_of(int piece, int half)
    {
        return &sums[piece / PIECES][piece % PIECES][2 * half];
    }

    __device__ __forceinline__ void add(unsigned stage, bool is_first)
    {
        float rescale[2];
        unrolled<2>([&](int half) { rescale[half] = shared.notes[stage].rescales[own_head(half)]; });
        if (!is_first && __any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            unrolled<PARTS * PIECES, 4>(
                [&](int piece, int i) { sums_of(piece, i / 2)[i % 2] *= rescale[i / 2]; });
        add_weighed(sums, agreed(shared_address(shared.weights[stage])),
                    agreed(shared_address(shared.tiles[stage]) + key_tile::offset(0, first_column())));
    }

    __device__ __forceinline__ void rotate_back(const tile_note &note)
    {
        const float2 *angles = note.angles + thread_now() % 4;
        unrolled<LINE_ITEMS / 8, 2>([&](int piece, int half) {
            float *pair = sums_of((COLUMNS - LINE_ITEMS) / 8 + piece, half);
            float2 back = rotated({pair[0], pair[1]}, angles[piece * 4].x, -angles[piece * 4].y);
            pair[0] = back.x, pair[1] = back.y;
        });
    }

    /* With the bits that coding the BF16 result would give. A part is a block. */
    __device__ __forceinline__ void write_codes(const sparse_job &job, const float (&inverses)[2])
    {
        static_assert(PART_COLUMNS == E4M3_BLOCK);
        unrolled<PARTS, 2>([&](int part, int half) {
            float largest = 0;
            unrolled<PIECES, 2>(
                [&](int piece, int i) { largest = fmaxf(largest, fabsf(sums[part][piece][2 * half + i])); });
            float scale =
                coded_rows_scale(unpack_bf16(pack_bf16(warp_max<4>(largest) * inverses[half], 0)).x);
            auto code = [&](int piece) {
                const float *pair = &sums[part][piece][2 * half];
                return code_pair(pack_bf16(pair[0] * inverses[half], pair[1] * inverses[half]), scale);
            };
            int head = job.first_head + own_head(half);
            int column = head * MAX_LATENT_RANK + first_column() + part * PART_COLUMNS;
            e4m3 *codes =
                p.op.coded.codes + (size_t)job.row * p.op.coded.stride + column + thread_now() % 4 * 16;
            unrolled<PIECES / 8>([&](int step) {
                uint32_t words[4];
                unrolled<4>(
                    [&](int i) { words[i] = code(step * 8 + 2 * i) | code(step * 8 + 2 * i + 1) << 16; });
                transpose_in_fours(words);
                if (head < p.op.n_heads)
                    *reinterpret_cast<uint4 *>(codes + step * 64) = {
                        __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                        __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
            });
            if (head < p.op.n_heads && thread_now() % 4 == 0)
                scale_at(p.op.coded, job.row, column) = scale;
        });
    }

    __device__ __forceinline__ void write(const sparse_job &job, const float (&inverses)[2])
    {
        if (Shape::HAS_WINDOW && job.part_item < 0 && p.op.coded.codes)
            return write_codes(job, inverses);
        int n_heads = p.op.n_heads - job.first_head;
        bf16 *out = job.part_item < 0
                        ? p.op.out + ((size_t)job.row * p.op.n_heads + job.first_head) * MAX_LATENT_RANK
                        : p.parts + (size_t)job.part_item * MAX_LATENT_RANK;
        out += own_head(0) * MAX_LATENT_RANK + first_column() + thread_now() % 4 * 8;
        unrolled<COLUMNS / 32, 2>([&](int step, int half) {
            uint32_t words[4];
            unrolled<4>([&](int i) {
                const float *pair = sums_of(step * 4 + i, half);
                words[i] = pack_bf16(pair[0] * inverses[half], pair[1] * inverses[half]);
            });
            transpose_in_fours(words);
            if (own_head(half) < n_heads)
                *reinterpret_cast<uint4 *>(out + half * 8 * MAX_LATENT_RANK +
                                           step * 32) = {words[0], words[1], words[2], words[3]};
        });
    }

    __device__ __forceinline__ void release(unsigned tile) const
    {
        __syncwarp();
        shared.queue.free(tile);
    }

    __device__ __forceinline__ void run()
    {
        for (unsigned tile = 0;; tile++) {
            unrolled<PARTS * PIECES, 4>([&](int piece, int i) { sums_of(piece, i / 2)[i % 2] = 0; });
            for (bool is_first = true;; is_first = false, tile++) {
                shared.weighed[tile % STAGES].await(tile / STAGES);
                add(tile % STAGES, is_first);
                if (shared.notes[tile % STAGES].ends_job)
                    break;
                release(tile);
            }
            const tile_note &note = shared.notes[tile % STAGES];
            if (Shape::HAS_WINDOW && first_column() > 0)
                rotate_back(note);
            float inverses[] = {note.inverses[own_head(0)], note.inverses[own_head(1)]};
            sparse_job job = note.job;
            bool ends_block = note.ends_block;
            release(tile);
            write(job, inverses);
            if (ends_block)
                return;
        }
    }
};
