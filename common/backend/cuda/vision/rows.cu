/* The image encoder's operations on single rows. Each adds the bias of the product before it, so activations
 * cross memory once between two products. */
#include "backend/cuda/runtime/device.cuh"
#include "backend/cuda/vision/vision.h"

constexpr int THREADS = 128, NORM_ROWS = THREADS / WARP;

static __global__ void __launch_bounds__(THREADS) cut_kernel(const __grid_constant__ cut_patches_op op)
{
    patch_place place = patch_grid_place(&op.grid, blockIdx.x);
    bf16 *out = op.out + (size_t)blockIdx.x * op.width;
    int area = op.side * op.side, per_colour = op.n_frames * area;
    await_inputs();
    for (int i = threadIdx.x; i < area; i += THREADS) {
        const uint8_t *pixel = patch_pixels(&op, place, i / op.side) + i % op.side * N_COLOURS;
        unrolled<N_COLOURS>([&](int colour) {
            bf16 item = patch_item(&op, pixel[colour], colour);
            for (int frame = 0; frame < op.n_frames; frame++)
                out[colour * per_colour + frame * area + i] = item;
        });
    }
    if (int padding = N_COLOURS * per_colour + threadIdx.x; padding < op.width)
        out[padding] = 0;
}

void cuda_cut_patches(backend *b, const cut_patches_op *op)
{
    CHECK(op->width - N_COLOURS * op->n_frames * op->side * op->side <= THREADS);
    launch(cut_kernel, op->grid.height * op->grid.width, THREADS, 0, cuda_stream_of(b), *op);
}

static __global__ void __launch_bounds__(THREADS) place_kernel(const __grid_constant__ place_patches_op op)
{
    size_t row = blockIdx.x;
    patch_place place = patch_grid_place(&op.grid, blockIdx.x);
    table_sample sample = patch_table_sample(&op, place);
    await_inputs();
    for (int column = threadIdx.x * 8; column < op.width; column += THREADS * 8) {
        float sums[8] = {}, entry[8];
        unrolled<4>([&](int corner) {
            load8(entry, sample.rows[corner] + column);
            unrolled<8>([&](int i) { sums[i] = fmaf(entry[i], sample.shares[corner], sums[i]); });
        });
        store8(op.residual + row * op.width + column, sums);
    }
    static_assert(MAX_VISION_HEAD_DIM / 2 <= THREADS);
    if (int pair = threadIdx.x, n_pairs = op.head_dim / 2; pair < n_pairs) {
        float *angles = op.angles + row * op.head_dim;
        sincosf(patch_angle(&op, place, pair), &angles[n_pairs + pair], &angles[pair]);
    }
}

void cuda_place_patches(backend *b, const place_patches_op *op)
{
    launch(place_kernel, op->grid.height * op->grid.width, THREADS, 0, cuda_stream_of(b), *op);
}

DEVICE void load_biased(float (&x)[8], const bf16 *from, const float *bias)
{
    float addends[8];
    load8(x, from);
    load8(addends, bias);
    unrolled<8>([&](int i) { x[i] += addends[i]; });
}

/* A warp takes a row. Each lane reads its own columns three times, the last two from the caches. */
static __global__ void __launch_bounds__(THREADS) layer_norm_kernel(layer_norm_op op)
{
    int row = blockIdx.x * NORM_ROWS + threadIdx.x / WARP;
    await_inputs();
    if (row >= op.n_rows)
        return;
    size_t first = (size_t)row * op.width;
    float *residual = op.residual + first;
    auto each_piece = [&](auto visit) {
        for (int column = threadIdx.x % WARP * 8; column < op.width; column += WARP * 8) {
            float x[8];
            load8(x, residual + column);
            visit(column, x);
        }
    };

    float sum = 0, squares = 0;
    each_piece([&](int column, float(&x)[8]) {
        if (op.in) {
            float addends[8];
            load_biased(addends, op.in + first + column, op.in_bias + column);
            unrolled<8>([&](int i) { x[i] += addends[i]; });
            store8(residual + column, x);
        }
        unrolled<8>([&](int i) { sum += x[i]; });
    });
    float mean = warp_sum(sum) / op.width;
    each_piece([&](int, float(&x)[8]) {
        unrolled<8>([&](int i) { squares = fmaf(x[i] - mean, x[i] - mean, squares); });
    });
    float scale = rsqrtf(warp_sum(squares) / op.width + op.eps);
    each_piece([&](int column, float(&x)[8]) {
        float weight[8], bias[8];
        load8(weight, op.weight + column);
        load8(bias, op.bias + column);
        unrolled<8>([&](int i) { x[i] = fmaf((x[i] - mean) * scale, weight[i], bias[i]); });
        store8(op.out + first + column, x);
    });
}

void cuda_layer_norm(backend *b, const layer_norm_op *op)
{
    launch(layer_norm_kernel, CEIL_DIV(op->n_rows, NORM_ROWS), THREADS, 0, cuda_stream_of(b), *op);
}

template <bool EXACT> static __global__ void __launch_bounds__(THREADS) gelu_kernel(gelu_op op)
{
    bf16 *items = op.rows + (size_t)blockIdx.x * op.width;
    await_inputs();
    for (int column = threadIdx.x * 8; column < op.width; column += THREADS * 8) {
        float x[8];
        load_biased(x, items + column, op.bias + column);
        unrolled<8>([&](int i) {
            x[i] = EXACT ? 0.5f * x[i] * erfcf(x[i] * -(float)M_SQRT1_2)
                         : __fdividef(x[i], 1.0f + __expf(-gelu_gate(x[i])));
        });
        store8(items + column, x);
    }
}

void cuda_gelu(backend *b, const gelu_op *op)
{
    launch(op->exact ? gelu_kernel<true> : gelu_kernel<false>, op->n_rows, THREADS, 0, cuda_stream_of(b),
           *op);
}

/* Four items from each half of a head: half of 72 is no multiple of 8. */
DEVICE void load_halves(float (&to)[8], const float *from, int apart)
{
    float4 low = *reinterpret_cast<const float4 *>(from),
           high = *reinterpret_cast<const float4 *>(from + apart);
    to[0] = low.x, to[1] = low.y, to[2] = low.z, to[3] = low.w;
    to[4] = high.x, to[5] = high.y, to[6] = high.z, to[7] = high.w;
}

static __global__ void __launch_bounds__(THREADS) rotate_kernel(rotate_heads_op op)
{
    size_t row = blockIdx.x;
    unsigned n_pairs = op.head_dim / 2, per_head = n_pairs / 4, n_heads = op.n_heads;
    bf16 *items = op.qkv + row * 3 * n_heads * op.head_dim;
    await_inputs();
    for (unsigned piece = threadIdx.x; piece < 3 * n_heads * per_head; piece += THREADS) {
        unsigned head = piece / per_head, pair = piece % per_head * 4, column = head * op.head_dim + pair;
        auto *low = reinterpret_cast<uint2 *>(items + column);
        auto *high = reinterpret_cast<uint2 *>(items + column + n_pairs);
        uint2 low_bits = *low, high_bits = *high;
        uint32_t bits[4] = {low_bits.x, low_bits.y, high_bits.x, high_bits.y};
        float x[8], turn[8];
        load_halves(x, op.bias + column, n_pairs);
        unrolled<4>([&](int i) {
            float2 two = unpack_bf16(bits[i]);
            x[2 * i] += two.x, x[2 * i + 1] += two.y;
        });
        if (head < 2 * n_heads) {
            load_halves(turn, op.angles + row * op.head_dim + pair, n_pairs);
            unrolled<4>([&](int i) {
                float first = x[i], second = x[4 + i], cosine = turn[i], sine = turn[4 + i];
                x[i] = fmaf(first, cosine, -second * sine);
                x[4 + i] = fmaf(second, cosine, first * sine);
            });
        }
        *low = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
        *high = {pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
    }
}

void cuda_rotate_heads(backend *b, const rotate_heads_op *op)
{
    launch(rotate_kernel, op->n_rows, THREADS, 0, cuda_stream_of(b), *op);
}
