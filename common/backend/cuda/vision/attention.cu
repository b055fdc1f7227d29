/* Our own attention within images. Tiles count from an image's first row, so its place in the pack changes no
 * bit. */
#include <algorithm>

#include "backend/cuda/attention/pipeline.cuh"
#include "backend/cuda/vision/vision.h"

constexpr int THREADS = 128, TILE_KEYS = 64;

struct packed_image {
    int start, length, first_job;
};

struct image_params {
    vision_attention_spec spec;
    packed_image images[MAX_PACKED_IMAGES + 1]; /* the largest first */
    float scale;                                /* in base 2 */
};

template <int DIM, int ROWS_, int KEYS_> struct image_shape {
    static constexpr int QK = ROUND_UP(DIM, MMA_SIDE), V = DIM, ROWS = ROWS_, KEYS = KEYS_;
    static constexpr bool LATENT = false, PAGED = false, HAS_SPANS = false;
};

/* A tile of one head's queries, as a job of attention_pipeline.cuh. Jobs come by image, then head, then tile,
 * so that those which run together share keys. */
template <typename Shape> struct image_job {
    using tile = shared_tile<ROUND_UP(Shape::QK, LINE_ITEMS)>;
    static constexpr int first_key = 0;

    const image_params &p;
    int start, end_key, first_row, first_column;

    __device__ image_job(const image_params &params, int index) : p(params)
    {
        const packed_image *image = p.images;
        while (image[1].first_job <= index)
            image++;
        int n_tiles = CEIL_DIV(image->length, Shape::ROWS);
        index -= image->first_job;
        start = image->start, end_key = image->length;
        first_row = index % n_tiles * Shape::ROWS, first_column = index / n_tiles * p.spec.head_dim;
    }

    __device__ int width() const
    {
        return p.spec.n_heads * p.spec.head_dim;
    }

    template <int ROWS, int COLUMNS>
    __device__ __forceinline__ void load_columns(tile to, const bf16 *from, int n_rows, int first) const
    {
        constexpr int ROW_THREADS = COLUMNS / 8, PASS = THREADS / ROW_THREADS;
        int row = threadIdx.x / ROW_THREADS, column = first + threadIdx.x % ROW_THREADS * 8,
            stride = 3 * width();
        uint32_t address = shared_address(to.at(row, column));
        from += row * stride + column;
        n_rows = column < p.spec.head_dim ? n_rows - row : 0;
        unrolled<ROWS / PASS>([&](int pass) {
            copy_async(address + tile::offset(pass * PASS, 0), from, pass * PASS < n_rows);
            from += PASS * stride;
        });
    }

    /* `part` counts queries, keys and values. Rows past the image's end become zeros: they may hold NaN. */
    template <int ROWS> __device__ __forceinline__ void load(tile to, int first, int part) const
    {
        constexpr int WHOLE = Shape::QK / LINE_ITEMS * LINE_ITEMS;
        const bf16 *from =
            p.spec.qkv + (size_t)(start + first) * 3 * width() + (part * width() + first_column);
        unrolled<WHOLE / LINE_ITEMS>(
            [&](int line) { load_columns<ROWS, LINE_ITEMS>(to, from, end_key - first, line * LINE_ITEMS); });
        if constexpr (WHOLE < Shape::QK)
            load_columns<ROWS, Shape::QK - WHOLE>(to, from, end_key - first, WHOLE);
    }

    __device__ void load_queries(tile to) const
    {
        load<Shape::ROWS>(to, first_row, 0);
    }

    __device__ void load_keys(tile to, int key) const
    {
        load<Shape::KEYS>(to, key, 1);
    }

    __device__ void load_values(tile to, int key) const
    {
        load<Shape::KEYS>(to, key, 2);
    }

    __device__ float scale() const
    {
        return p.scale;
    }

    __device__ int last_key(int) const
    {
        return end_key - 1;
    }

    __device__ int output_width() const
    {
        return p.spec.head_dim;
    }

    __device__ bf16 *output_of(int row) const
    {
        return first_row + row < end_key
                   ? p.spec.out + (size_t)(start + first_row + row) * width() + first_column
                   : nullptr;
    }

    template <int LINES> __device__ void store(int first, const output_lines<4, LINES> &lines) const
    {
        lines.store(output_width(), [&](int i) { return output_of(first + 4 * i); });
    }
};

/* Heads are padded with zeros up to DIM. A warp has BANDS × 16 queries. Heads of 72 take five steps for their
 * scores and nine for their values, however wide their rows are in shared memory. */
template <int DIM, int BANDS> struct warp_queries {
    static constexpr int STEPS = CEIL_DIV(DIM, MMA_SIDE), BLOCK_ROWS = THREADS / WARP * BANDS * MMA_SIDE;
    using job = image_job<image_shape<DIM, BLOCK_ROWS, TILE_KEYS>>;
    using tile = typename job::tile;
    using tile_scores = float[BANDS][TILE_KEYS / 8][4];
    static_assert(BLOCK_ROWS <= 2 * TILE_KEYS, "queries pass through the tiles of keys and values");

    uint32_t queries[BANDS][STEPS][4];
    float sums[BANDS][DIM / 8][4];
    float peak[BANDS][2], mass[BANDS][2]; /* The mass is that of this lane's keys alone. */

    DEVICE int first_row()
    {
        return threadIdx.x / WARP * BANDS * MMA_SIDE;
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
            unrolled<BANDS, 2>([&](int band, int half) { hide_keys(scores[band], half, n_keys - 1); });
    }

    /* Turns scores into weights, and brings what has been summed so far to the same scale. */
    __device__ __forceinline__ void weigh(tile_scores &scores, float scale)
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            float best = fmaxf(peak[band][half], warp_max<4>(best_score(scores[band], half)) * scale),
                  total = 0;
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

    __device__ __forceinline__ void write(const job &to) const
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            bf16 *out = to.output_of(first_row() + band * MMA_SIDE + half * 8 + lane_row());
            float inverse = inverse_mass(warp_sum<4>(mass[band][half]));
            unrolled<DIM / 8>([&](int j) {
                if (out && j * 8 < to.output_width())
                    *reinterpret_cast<uint32_t *>(out + j * 8 + lane_column()) =
                        output_pair(sums[band][j][2 * half], sums[band][j][2 * half + 1], inverse);
            });
        });
    }
};

[[maybe_unused]] DEVICE void await_tile()
{
    copy_commit();
    copy_wait<0>();
    __syncthreads();
}

/* Without warp groups, a block keeps one job's queries in registers. */
template <typename Warp>
static __global__ void __launch_bounds__(THREADS, 2) image_kernel(const __grid_constant__ image_params p)
{
    if constexpr (!HAS_WARP_GROUPS) {
        using tile = typename Warp::tile;
        __shared__ __align__(128) char memory[2 * TILE_KEYS * tile::ROW_BYTES];
        tile keys = {memory}, values = keys.from_row(TILE_KEYS);
        typename Warp::job job(p, blockIdx.x);
        await_inputs();
        Warp warp = {};
        job.load_queries(keys);
        await_tile();
        warp.start(keys);
        __syncthreads();
        job.load_keys(keys, 0);
        for (int key = 0; key < job.end_key; key += TILE_KEYS) {
            typename Warp::tile_scores scores = {};
            await_tile();
            job.load_values(values, key);
            warp.score(scores, keys, job.end_key - key);
            await_tile();
            if (key + TILE_KEYS < job.end_key)
                job.load_keys(keys, key + TILE_KEYS);
            warp.weigh(scores, p.scale);
            warp.mix(scores, values);
        }
        warp.write(job);
    }
}

template <int DIM, int BANDS> static void launch_images(image_params &p, int n_images, cudaStream_t stream)
{
    using warp = warp_queries<DIM, BANDS>;
    using by_groups = image_shape<DIM, PIPELINE_ROWS, 2 * TILE_KEYS>;
    int tile_rows = device_has_warp_groups() ? PIPELINE_ROWS : warp::BLOCK_ROWS;
    for (packed_image *image = p.images; image < p.images + n_images; image++)
        image[1].first_job = image->first_job + CEIL_DIV(image->length, tile_rows) * p.spec.n_heads;
    int n_jobs = p.images[n_images].first_job;
    if (device_has_warp_groups())
        launch_pipeline<by_groups, image_job<by_groups>>(p, n_jobs, stream);
    else
        launch(image_kernel<warp>, n_jobs, THREADS, 0, stream, p);
}

void cuda_attend_images(const vision_attention_spec *spec, const image_rows *images, cudaStream_t stream)
{
    int n_images = images->n_images;
    CHECK(spec->head_dim <= MAX_VISION_HEAD_DIM && n_images <= MAX_PACKED_IMAGES);
    image_params p = {*spec, {}, LOG2_E / sqrtf((float)spec->head_dim)};
    for (int i = 0; i < n_images; i++)
        p.images[i] = {images->starts[i], images->starts[i + 1] - images->starts[i], 0};
    std::sort(p.images, p.images + n_images,
              [](const packed_image &x, const packed_image &y) { return x.length > y.length; });
    if (spec->head_dim <= 64)
        launch_images<64, 2>(p, n_images, stream);
    else if (spec->head_dim <= 72)
        launch_images<72, 2>(p, n_images, stream);
    else
        launch_images<MAX_VISION_HEAD_DIM, 1>(p, n_images, stream);
}
