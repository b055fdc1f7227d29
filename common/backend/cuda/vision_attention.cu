/* Our own attention within images. A block keeps a tile of one head's queries in registers, and walks over
 * its image's keys. Tiles count from the image's first row, so its place in the pack changes no bit. */
#include "backend/cuda/attention_tiles.cuh"
#include "backend/cuda/vision.h"

constexpr int THREADS = 128, TILE_KEYS = 64;

struct image_params {
    vision_attention_spec spec;
    image_rows images;
    int first_blocks[MAX_PACKED_IMAGES + 1];
    float scale; /* in base 2 */
};

/* Heads are padded with zeros up to DIM. A warp has BANDS × 16 queries. Heads of 72 take five steps for their
 * scores and nine for their values, however wide their rows are in shared memory. */
template <int DIM, int BANDS> struct warp_queries {
    static constexpr int STEPS = CEIL_DIV(DIM, MMA_SIDE), BLOCK_ROWS = THREADS / WARP * BANDS * MMA_SIDE;
    using tile = shared_tile<ROUND_UP(DIM, 64)>;
    using tile_scores = float[BANDS][TILE_KEYS / 8][4];
    static_assert(BLOCK_ROWS <= 2 * TILE_KEYS, "queries pass through the tiles of keys and values");

    uint32_t queries[BANDS][STEPS][4];
    float sums[BANDS][DIM / 8][4];
    float peak[BANDS][2], mass[BANDS][2]; /* The mass is that of this lane's keys alone. */

    DEVICE int first_row()
    {
        return threadIdx.x / WARP * BANDS * MMA_SIDE;
    }

    /* The whole block starts copying. Rows past the image's end become zeros: they may hold NaN. */
    template <int ROWS> DEVICE void fetch(tile to, const bf16 *from, int stride, int n_rows, int head_dim)
    {
        constexpr unsigned PIECES = 2 * STEPS;
        static_assert(ROWS * PIECES % THREADS == 0);
        unrolled<ROWS * PIECES / THREADS>([&](int i) {
            unsigned piece = i * THREADS + threadIdx.x;
            int row = piece / PIECES, column = piece % PIECES * 8;
            bool present = row < n_rows && column < head_dim;
            copy_async(shared_address(to.at(row, column)), from + (present ? row * stride + column : 0),
                       present);
        });
        copy_commit();
    }

    __device__ __forceinline__ void start(tile from)
    {
        uint32_t address = from.left(first_row());
        unrolled<BANDS, STEPS>(
            [&](int band, int step) { load_tiles(queries[band][step], from.step(address, band, step)); });
        unrolled<BANDS, 2>([&](int band, int half) { peak[band][half] = NO_PEAK; });
    }

    __device__ __forceinline__ void score(tile_scores &scores, tile keys, int n_keys) const
    {
        uint32_t address = keys.right(0);
        unrolled<STEPS, TILE_KEYS / MMA_SIDE>([&](int step, int j) {
            uint32_t k[4];
            load_tiles(k, keys.step(address, j, step));
            unrolled<BANDS>([&](int band) { mma_wide(&scores[band][2 * j], queries[band][step], k); });
        });
        if (n_keys < TILE_KEYS)
            unrolled<TILE_KEYS / 8, 4>([&](int j, int i) {
                if (j * 8 + lane_column() + i % 2 >= n_keys)
                    unrolled<BANDS>([&](int band) { scores[band][j][i] = -INFINITY; });
            });
    }

    /* Turns scores into weights, and brings what has been summed so far to the same scale. */
    __device__ __forceinline__ void weigh(tile_scores &scores, float scale)
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            float best = -INFINITY, total = 0;
            unrolled<TILE_KEYS / 8, 2>(
                [&](int j, int i) { best = fmaxf(best, scores[band][j][2 * half + i]); });
            best = fmaxf(peak[band][half], warp_max<4>(best) * scale);
            unrolled<TILE_KEYS / 8, 2>([&](int j, int i) {
                float &item = scores[band][j][2 * half + i];
                total += item = key_weight(item, scale, best);
            });
            float factor = power_of_two(peak[band][half] - best);
            unrolled<DIM / 8, 2>([&](int j, int i) { sums[band][j][2 * half + i] *= factor; });
            mass[band][half] = fmaf(mass[band][half], factor, total);
            peak[band][half] = best;
        });
    }

    __device__ __forceinline__ void mix(const tile_scores &weights, tile values)
    {
        uint32_t address = values.left(0);
        unrolled<TILE_KEYS / MMA_SIDE>([&](int step) {
            uint32_t left[BANDS][4], v[4];
            unrolled<BANDS, 4>([&](int band, int i) {
                const float *pair = &weights[band][2 * step + i / 2][i % 2 * 2];
                left[band][i] = pack_bf16(pair[0], pair[1]);
            });
            unrolled<DIM / 8>([&](int j) {
                if (j % 2 == 0)
                    load_tiles_transposed(v, values.step(address, step, j / 2));
                unrolled<BANDS>(
                    [&](int band) { mma_bf16(sums[band][j], left[band], v[j % 2 * 2], v[j % 2 * 2 + 1]); });
            });
        });
    }

    __device__ __forceinline__ void write(bf16 *out, int stride, int n_rows, int head_dim) const
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            int row = first_row() + band * MMA_SIDE + half * 8 + lane_row();
            float inverse = inverse_mass(warp_sum<4>(mass[band][half]));
            unrolled<DIM / 8>([&](int j) {
                if (row < n_rows && j * 8 < head_dim)
                    *reinterpret_cast<uint32_t *>(out + row * stride + j * 8 + lane_column()) =
                        output_pair(sums[band][j][2 * half], sums[band][j][2 * half + 1], inverse);
            });
        });
    }
};

DEVICE void await_tile()
{
    copy_wait<0>();
    __syncthreads();
}

/* Blocks come by image, then head, then tile of queries, so that those which run together share keys. */
template <typename Warp>
static __global__ void __launch_bounds__(THREADS, 2) image_kernel(const __grid_constant__ image_params p)
{
    using tile = typename Warp::tile;
    __shared__ __align__(128) char memory[2 * TILE_KEYS * tile::ROW_BYTES];
    tile keys = {memory}, values = {memory + TILE_KEYS * tile::ROW_BYTES};
    int image = 0;
    while (p.first_blocks[image + 1] <= (int)blockIdx.x)
        image++;
    int start = p.images.starts[image], length = p.images.starts[image + 1] - start;
    int block = blockIdx.x - p.first_blocks[image], n_tiles = CEIL_DIV(length, Warp::BLOCK_ROWS);
    int first = block % n_tiles * Warp::BLOCK_ROWS, dim = p.spec.head_dim, column = block / n_tiles * dim;
    int width = p.spec.n_heads * dim, stride = 3 * width;
    auto row_at = [&](int row) { return p.spec.qkv + (size_t)(start + row) * stride + column; };
    auto fetch = [&](tile to, int key, int part) {
        Warp::template fetch<TILE_KEYS>(to, row_at(key) + part * width, stride, length - key, dim);
    };

    await_inputs();
    Warp warp = {};
    Warp::template fetch<Warp::BLOCK_ROWS>(keys, row_at(first), stride, length - first, dim);
    await_tile();
    warp.start(keys);
    __syncthreads();
    fetch(keys, 0, 1);
    for (int key = 0; key < length; key += TILE_KEYS) {
        typename Warp::tile_scores scores = {};
        await_tile();
        fetch(values, key, 2);
        warp.score(scores, keys, length - key);
        await_tile();
        if (key + TILE_KEYS < length)
            fetch(keys, key + TILE_KEYS, 1);
        warp.weigh(scores, p.scale);
        warp.mix(scores, values);
    }
    warp.write(p.spec.out + (size_t)(start + first) * width + column, width, length - first, dim);
}

template <typename Warp> static void launch_images(image_params &p, cudaStream_t stream)
{
    for (int i = 0; i < p.images.n_images; i++) {
        int n_tiles = CEIL_DIV(p.images.starts[i + 1] - p.images.starts[i], Warp::BLOCK_ROWS);
        p.first_blocks[i + 1] = p.first_blocks[i] + n_tiles * p.spec.n_heads;
    }
    launch(image_kernel<Warp>, p.first_blocks[p.images.n_images], THREADS, 0, stream, p);
}

void cuda_attend_images(const vision_attention_spec *spec, const image_rows *images, cudaStream_t stream)
{
    CHECK(spec->head_dim <= MAX_VISION_HEAD_DIM && images->n_images <= MAX_PACKED_IMAGES);
    image_params p = {*spec, *images, {}, LOG2_E / sqrtf((float)spec->head_dim)};
    if (spec->head_dim <= 64)
        launch_images<warp_queries<64, 2>>(p, stream);
    else if (spec->head_dim <= 72)
        launch_images<warp_queries<72, 2>>(p, stream);
    else
        launch_images<warp_queries<MAX_VISION_HEAD_DIM, 1>>(p, stream);
}
