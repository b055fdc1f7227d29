/* The arithmetic of kv_write_op for one head: RMS norm, rotation (RoPE) and FP8 coding. Every kernel that
 * writes KV uses it, so a row has the same bytes on every path.
 *
 * Half a warp takes a head, 128 channels a step. A lane has two runs of four channels of each step, chosen so
 * that both channels of a rotary pair are its own. */
#pragma once

#include "backend/cuda/runtime/coding.cuh"

constexpr int HEAD_LANES = 16, HEAD_STEP = HEAD_LANES * 8;
static_assert(HEAD_STEP == FP8_LATENT_GROUP);

template <typename Vector, typename Item> DEVICE Vector load_as(const Item *from)
{
    return *reinterpret_cast<const Vector *>(from);
}

/* What happens to a lane's eight channels of one step, in every head of a span. */
struct channel_rule {
    int low, high; /* the first columns of the two runs */
    bool present, rotated;
    float weights[8], cosines[4], sines[4];

    DEVICE void load_four(float *to, const float *from)
    {
        float4 items = load_as<float4>(from);
        to[0] = items.x, to[1] = items.y, to[2] = items.z, to[3] = items.w;
    }

    __device__ __forceinline__ void load(const kv_write_op &op, const kv_span &span, const float *angles,
                                         int column, bool wanted)
    {
        int at = column - span.rotate_from;
        present = wanted && column < span.head_dim;
        rotated = present && span.rotate_from != NOT_ROTATED && at >= 0 && at < 2 * op.n_pairs;
        bool apart = rotated && !op.adjacent_pairs;
        low = apart ? column - at / 2 : column;
        high = low + (apart ? op.n_pairs : 4);
        unrolled<8>([&](int i) { weights[i] = 1; });
        if (present && span.norm)
            load_four(weights, span.norm + low), load_four(weights + 4, span.norm + high);
        if (rotated)
            load_four(cosines, angles + at / 2), load_four(sines, angles + op.n_pairs + at / 2);
    }

    __device__ __forceinline__ void rotate(int pair, float &x, float &y) const
    {
        float turned = fmaf(x, cosines[pair], -y * sines[pair]);
        y = fmaf(y, cosines[pair], x * sines[pair]);
        x = turned;
    }

    __device__ __forceinline__ uint4 apply(uint4 bits, float scale, bool adjacent_pairs) const
    {
        float x[8];
        unpack8(x, bits);
        unrolled<8>([&](int i) { x[i] = weights[i] * (x[i] * scale); });
        if (rotated && adjacent_pairs)
            unrolled<4>([&](int i) { rotate(i, x[2 * i], x[2 * i + 1]); });
        else if (rotated)
            unrolled<4>([&](int i) { rotate(i, x[i], x[4 + i]); });
        return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
    }
};

/* A lane's part of a head, with zeros where there is no channel. */
template <int STEPS> struct head_bits {
    uint4 steps[STEPS];
};

template <int STEPS> struct head_codes {
    uint2 steps[STEPS];
    float scales[STEPS];
};

DEVICE uint32_t largest_magnitude(uint4 bits)
{
    auto of_pair = [](uint32_t pair) { return max(fp8_magnitude(pair), fp8_magnitude(pair >> 16)); };
    return max(max(of_pair(bits.x), of_pair(bits.y)), max(of_pair(bits.z), of_pair(bits.w)));
}

DEVICE uint32_t encode_four(uint32_t low, uint32_t high, float inverse)
{
    auto encode = [&](uint32_t pair) -> uint32_t {
        float2 x = unpack_bf16(pair);
        return pack_e4m3(x.x * inverse, x.y * inverse);
    };
    return encode(low) | encode(high) << 16;
}

/* For a head that is stored in one piece. */
struct bytes_from {
    void *first;

    __device__ char *operator()(int byte) const
    {
        return static_cast<char *>(first) + byte;
    }
};

/* The heads of one span of one row. The whole warp must call `transform` and `encode`. */
template <int STEPS> struct head_rule {
    channel_rule steps[STEPS];
    bool normed, adjacent_pairs, one_group;
    float inverse_dim, eps;

    /* Reads weights and angles, but no head. Unless `wanted`, nothing is ever read or written. */
    __device__ __forceinline__ head_rule(const kv_write_op &op, const kv_span &span, int64_t row, bool wanted)
    {
        normed = span.norm, adjacent_pairs = op.adjacent_pairs, eps = op.eps;
        one_group = span.head_dim <= op.kv.fp8.group_width;
        inverse_dim = __fdividef(1, span.head_dim);
        unrolled<STEPS>([&](int step) {
            steps[step].load(op, span, op.angles + row * 2 * op.n_pairs,
                             step * HEAD_STEP + threadIdx.x % HEAD_LANES * 8, wanted);
        });
    }

    __device__ __forceinline__ head_bits<STEPS> load(const bf16 *head, bool wanted = true) const
    {
        head_bits<STEPS> bits = {};
        unrolled<STEPS>([&](int step) {
            if (!wanted || !steps[step].present)
                return;
            uint2 low = load_as<uint2>(head + steps[step].low),
                  high = load_as<uint2>(head + steps[step].high);
            bits.steps[step] = {low.x, low.y, high.x, high.y};
        });
        return bits;
    }

    __device__ __forceinline__ void transform(head_bits<STEPS> &bits) const
    {
        float squares = 0;
        unrolled<STEPS>([&](int step) {
            float x[8];
            unpack8(x, bits.steps[step]);
            unrolled<8>([&](int i) { squares = fmaf(x[i], x[i], squares); });
        });
        squares = warp_sum<HEAD_LANES>(squares);
        float scale = normed ? rsqrtf(fmaf(squares, inverse_dim, eps)) : 1;
        unrolled<STEPS>(
            [&](int step) { bits.steps[step] = steps[step].apply(bits.steps[step], scale, adjacent_pairs); });
    }

    /* `at(byte)` is where that byte of the head goes. */
    template <typename At> __device__ __forceinline__ void store(const head_bits<STEPS> &bits, At at) const
    {
        unrolled<STEPS>([&](int step) {
            if (!steps[step].present)
                return;
            *reinterpret_cast<uint2 *>(at(2 * steps[step].low)) = {bits.steps[step].x, bits.steps[step].y};
            *reinterpret_cast<uint2 *>(at(2 * steps[step].high)) = {bits.steps[step].z, bits.steps[step].w};
        });
    }

    /* As fp8_row_store. The head is one group, or else each step is. */
    __device__ __forceinline__ head_codes<STEPS> encode(const head_bits<STEPS> &bits) const
    {
        uint32_t largest[STEPS], overall = 0;
        unrolled<STEPS>([&](int step) {
            largest[step] = warp_max<HEAD_LANES>(largest_magnitude(bits.steps[step]));
            overall = max(overall, largest[step]);
        });
        head_codes<STEPS> coded;
        unrolled<STEPS>([&](int step) {
            coded.scales[step] = fp8_scale(one_group ? overall : largest[step]);
            float inverse = __frcp_rn(coded.scales[step]);
            uint4 b = bits.steps[step];
            coded.steps[step] = {encode_four(b.x, b.y, inverse), encode_four(b.z, b.w, inverse)};
        });
        return coded;
    }

    template <typename At>
    __device__ __forceinline__ void store(const head_codes<STEPS> &coded, At at, float *scales) const
    {
        unrolled<STEPS>([&](int step) {
            if (!steps[step].present)
                return;
            *reinterpret_cast<uint32_t *>(at(steps[step].low)) = coded.steps[step].x;
            *reinterpret_cast<uint32_t *>(at(steps[step].high)) = coded.steps[step].y;
            if (threadIdx.x % HEAD_LANES == 0 && (step == 0 || !one_group))
                scales[step] = coded.scales[step];
        });
    }
};
