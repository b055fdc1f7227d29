/* Gated DeltaNet for generated tokens, one at a time. A block takes one head of one run, with S in its
 * registers. Each warp has every key of 16 values, so warps meet only between the stages of a tile of tokens.
 *
 * The bytes of S bound a large batch. It is therefore written once in SETTLING_PERIOD tokens, and the steps
 * between repeat a few tokens instead, with the same arithmetic. */
#include "backend/cuda/state/delta.cuh"

constexpr int THREADS = 256, BLOCKS_PER_PROCESSOR = 2, TILE_TOKENS = 12;
constexpr int LANE_VALUES = 4, VALUE_LANES = 4, KEY_LANES = WARP / VALUE_LANES, LANE_SLOTS = 2;
constexpr int ROW_THREADS = 64; /* that copy one token's inputs */
static_assert(KEY_LANES * LANE_SLOTS == MATRIX_SLOTS && INPUT_PIECES <= ROW_THREADS);

struct alignas(16) staged_token {
    float parts[PART_A][DIM];      /* the scan leaves its results in the place of v */
    float kept, strength, overlap; /* the last is q · k */
};

struct alignas(16) decode_memory {
    float taps[CONV_WIDTH][PART_A * DIM], norm[DIM];
    bf16 inputs[HALO + TILE_TOKENS][INPUT_PIECES * 8], z[TILE_TOKENS][DIM];
    staged_token tokens[TILE_TOKENS];
    float decay, decay_bias;
};

/* Its positions. It is empty if another block has its rows. */
struct run {
    int first_row, first, end, table;

    __device__ int64_t row_at(int position) const
    {
        return first_row + position - first;
    }
};

DEVICE run run_from(const row_places &at, int group)
{
    int first_row = group_start(&at.groups, group);
    if (first_row == group_start(&at.groups, group + 1))
        return {};
    int first = at.positions[first_row], table = at.tables[first_row];
    auto lanes_outside = [&](int distance) {
        int wanted = first_row + distance + (int)threadIdx.x % WARP,
            row = min(max(wanted, 0), at.n_decode_rows - 1);
        int position = at.positions[row], own_table = at.tables[row];
        return __ballot_sync(ALL_LANES, row != wanted || position == NO_POSITION || own_table != table);
    };
    unsigned outside = lanes_outside(-1);
    if (outside % 4 != 1) /* The row before must be outside, and the first inside. */
        return {};
    int distance = -1;
    for (outside &= ~1u; !outside; outside = lanes_outside(distance))
        distance += WARP;
    return {first_row, first, first + distance + __ffs((int)outside) - 1, table};
}

/* Of a run that begins with `group`. */
DEVICE int last_group_start(const decode_groups &groups, int group, int64_t end_row)
{
    while (group_start(&groups, group + 1) < end_row)
        group++;
    return group_start(&groups, group);
}

/* A thread's part of S. */
struct matrix_part {
    float items[LANE_SLOTS * KEYS_IN_SLOT][LANE_VALUES] = {};

    DEVICE int first_value()
    {
        return (threadIdx.x / WARP * VALUE_LANES + threadIdx.x % VALUE_LANES) * LANE_VALUES;
    }

    DEVICE int slot_index(int own)
    {
        return own * KEY_LANES + threadIdx.x % WARP / VALUE_LANES;
    }

    /* Calls `visit(stored, own)` for each key that the head has. */
    template <typename Visit> __device__ void for_keys(const char *own_slot, int value_dim, Visit visit)
    {
        unrolled<LANE_SLOTS>([&](int own) {
            float *slot = slot_in_lane<float>(own_slot, slot_index(own));
            if (slot && first_value() < value_dim)
                unrolled<KEYS_IN_SLOT>([&](int key) {
                    visit(reinterpret_cast<float4 *>(slot + first_value() + key * value_dim),
                          items[own * KEYS_IN_SLOT + key]);
                });
        });
    }

    /* Calls `visit(factor, own)` with each key's item of `vector`. */
    template <typename Visit> __device__ void with_vector(const float *vector, Visit visit)
    {
        unrolled<LANE_SLOTS>([&](int own) {
            float factors[KEYS_IN_SLOT];
            load8(factors, vector + slot_index(own) * KEYS_IN_SLOT);
            unrolled<KEYS_IN_SLOT>([&](int key) { visit(factors[key], items[own * KEYS_IN_SLOT + key]); });
        });
    }

    __device__ void multiply(float (&sums)[LANE_VALUES], const float *vector)
    {
        unrolled<LANE_VALUES>([&](int i) { sums[i] = 0; });
        with_vector(vector, [&](float factor, float(&own)[LANE_VALUES]) {
            unrolled<LANE_VALUES>([&](int i) { sums[i] = fmaf(own[i], factor, sums[i]); });
        });
#pragma unroll
        for (int distance = VALUE_LANES; distance < WARP; distance *= 2)
            unrolled<LANE_VALUES>([&](int i) { sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance); });
    }

    /* The result is found from the old S, which need not be corrected unless it `lasts`. */
    template <bool ANSWERS> __device__ void take(staged_token &token, bool lasts)
    {
        auto *place = reinterpret_cast<float4 *>(&token.parts[PART_V][first_value()]);
        float4 value = *place;
        float kept = token.kept, changes[] = {value.x, value.y, value.z, value.w}, known[LANE_VALUES];
        multiply(known, token.parts[PART_K]);
        unrolled<LANE_VALUES>(
            [&](int i) { changes[i] = token.strength * fmaf(-kept, known[i], changes[i]); });
        if constexpr (ANSWERS) {
            float results[LANE_VALUES];
            multiply(results, token.parts[PART_Q]);
            unrolled<LANE_VALUES>(
                [&](int i) { results[i] = fmaf(token.overlap, changes[i], kept * results[i]); });
            __syncwarp();
            if (slot_index(0) == 0)
                *place = {results[0], results[1], results[2], results[3]};
        }
        if (lasts)
            with_vector(token.parts[PART_K], [&](float key, float(&own)[LANE_VALUES]) {
                unrolled<LANE_VALUES>([&](int i) { own[i] = fmaf(key, changes[i], own[i] * kept); });
            });
    }
};

DEVICE void fetch_weights(const recurrence_op &op, int head, input_piece piece, decode_memory &shared)
{
    static_assert(THREADS / ROW_THREADS == CONV_WIDTH);
    int tap = threadIdx.x / ROW_THREADS, item = threadIdx.x % ROW_THREADS * 8, channel = threadIdx.x * 4;
    if (item < PART_A * DIM)
        unrolled<2>([&](int half) {
            copy_async(shared_address(&shared.taps[tap][item + 4 * half]), taps_of(op, piece, tap) + 4 * half,
                       piece.present);
        });
    if (channel < op.value_dim)
        copy_async(shared_address(&shared.norm[channel]), op.norm + channel);
    if (threadIdx.x == THREADS - 1) {
        copy_word_async(shared_address(&shared.decay), op.decay + head, true);
        copy_word_async(shared_address(&shared.decay_bias), op.decay_bias + head, true);
    }
}

/* A warp brings into L2 the state of the block that will follow this one on its processor, or thereabouts. */
DEVICE void prefetch_state(const recurrence_op &op, unsigned distance)
{
#if __CUDA_ARCH__ >= 900
    unsigned block = blockIdx.y * gridDim.x + blockIdx.x + distance, group = block / gridDim.x;
    int row = group < gridDim.y ? group_start(&op.at.groups, (int)group) : op.at.n_decode_rows;
    if (row == op.at.n_decode_rows || op.at.positions[row] == NO_POSITION)
        return;
    int head = (int)(block % gridDim.x), age = (int)threadIdx.x % WARP - HISTORY_LANE,
        first = op.at.positions[row];
    const char *from = lane_slot(op, op.at.tables[row], head);
    auto *history = slot_in_lane<head_history>(from, HISTORY_LANE);
    int bytes = age < 0    ? op.matrices.slot_bytes
                : age == 0 ? (int)sizeof *history
                           : recurrence_entry_width(&op) * (int)sizeof(bf16);
    if (age > 0 &&
        age <= min(first, HALO + (first + head) % SETTLING_PERIOD)) /* as far back as without drafts */
        from = reinterpret_cast<const char *>(recurrence_entry(&op, history, first - age));
    if (from)
        prefetch_bytes(from, bytes);
#endif
}

/* Calls `visit(position, staged)` for this thread's piece of the tokens [from, to), in a tile from `tile`. */
template <typename Visit>
DEVICE void for_inputs(decode_memory &shared, int tile, int from, int to, Visit visit)
{
    int index = threadIdx.x % ROW_THREADS;
#pragma unroll 1
    for (int position = from + (int)threadIdx.x / ROW_THREADS; position < to && index < INPUT_PIECES;
         position += THREADS / ROW_THREADS)
        visit(position, &shared.inputs[HALO + position - tile][index * 8]);
}

/* The first tasks give a warp one token's q and k. The others give it two tokens' v. */
DEVICE void stage_tokens(const recurrence_op &op, int head, int n_tokens, decode_memory &shared)
{
    int half = threadIdx.x % WARP / HEAD_LANES;
#pragma unroll 1
    for (int task = warp_index(); task < n_tokens + CEIL_DIV(n_tokens, 2); task += THREADS / WARP) {
        int part = task < n_tokens ? half : PART_V,
            token = task < n_tokens ? task : 2 * (task - n_tokens) + half;
        float items[8], overlap = 0;
        convolve<false>(items, [&](int tap, float(&weights)[8], float(&inputs)[8]) {
            load8(weights, &shared.taps[tap][part * DIM + lane_channel()]);
            load8(inputs, &shared.inputs[min(token, n_tokens - 1) + tap][part * DIM + lane_channel()]);
        });
        if (task < n_tokens) {
            float factor = length_factor(op, part, items);
            unrolled<8>([&](int i) {
                overlap = fmaf(items[i], __shfl_xor_sync(ALL_LANES, items[i], HEAD_LANES), overlap);
                items[i] *= factor;
            });
            overlap =
                warp_sum<HEAD_LANES>(overlap) * (factor * __shfl_xor_sync(ALL_LANES, factor, HEAD_LANES));
            if (threadIdx.x % WARP == 0)
                shared.tokens[token].overlap = overlap;
        }
        store8(&shared.tokens[token].parts[part][lane_channel()], items);
    }
    int token = THREADS - 1 - (int)threadIdx.x; /* The last warp has the least to do. */
    if (token < n_tokens) {
        const bf16 *gates = &shared.inputs[HALO + token][PART_A * DIM + recurrence_gate(&op, head)];
        shared.tokens[token].kept = power_of_two(log_kept(shared.decay, shared.decay_bias, gates[0]));
        shared.tokens[token].strength = fast_sigmoid(bf16_to_float(gates[WIDTH_ALIGN]));
    }
}

/* Half a warp writes the output of one of a tile's tokens, if it `answers`. */
DEVICE void emit(const recurrence_op &op, int head, int64_t row, bool answers, const decode_memory &shared)
{
    int token = threadIdx.x / HEAD_LANES;
    if (!__any_sync(ALL_LANES, answers))
        return;
    float results[8], norm[8];
    load8(results, &shared.tokens[token].parts[PART_V][lane_channel()]);
    float factor = norm_factor(op, results);
    if (!answers || lane_channel() >= op.value_dim)
        return;
    load8(norm, &shared.norm[lane_channel()]);
    gate_results<false>(results, factor, norm,
                        *reinterpret_cast<const uint4 *>(&shared.z[token][lane_channel()]));
    write_output(op, head, row, pack8(results));
}

DEVICE bool is_padding(const recurrence_op &op, int row)
{
    return row < op.at.n_decode_rows && lane_channel() < op.value_dim && op.at.positions[row] == NO_POSITION;
}

/* Places and state are older than the kernel before this one, so only inputs and the output wait for it. */
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    delta_decode_kernel(const __grid_constant__ recurrence_op op, int n_resident)
{
    __shared__ decode_memory shared;
    int head = blockIdx.x, group = blockIdx.y, own_token = threadIdx.x / HEAD_LANES;
    int spare_row = own_token * gridDim.y + group; /* Blocks share the zeroing of padding rows. */
    bool pads = is_padding(op, spare_row);
    run r = run_from(op.at, group);
    if (r.end > 0) {
        const char *own_slot = lane_slot(op, r.table, head);
        input_piece piece = input_piece_of(op, head, threadIdx.x % ROW_THREADS);
        fetch_weights(op, head, piece, shared);
        auto *history = slot_in_lane<head_history>(own_slot, HISTORY_LANE);
        int n_settled = __ldcg(&history->n_settled);
        matrix_part matrix;
        if (r.first > 0)
            matrix.for_keys(own_slot, op.value_dim, [](float4 *stored, float(&own)[LANE_VALUES]) {
                float4 items = __ldcs(stored);
                own[0] = items.x, own[1] = items.y, own[2] = items.z, own[3] = items.w;
            });
        if (warp_index() == THREADS / WARP - 1)
            prefetch_state(op, n_resident);

        /* Heads write in turn, so that every step costs the same. */
        int n_certain = r.first + 1 + last_group_start(op.at.groups, group, r.row_at(r.end)) - r.first_row;
        n_settled = recurrence_resumes_at(r.first, n_settled);
        bool settles = r.first == 0 || r.end - n_settled > MAX_UNSETTLED ||
                       (n_certain + head) / SETTLING_PERIOD > (n_settled + head) / SETTLING_PERIOD;
        int to_settle = settles ? n_certain : n_settled;
        await_inputs();
        for (int tile = n_settled; tile < r.end; tile += TILE_TOKENS) {
            int end = min(r.end, tile + TILE_TOKENS);
            for_inputs(shared, tile, tile - HALO, end, [&](int position, bf16 *staged) {
                const bf16 *from = position < r.first
                                       ? recurrence_entry(&op, history, max(position, 0)) + piece.kept_column
                                       : piece.in_row(r.row_at(position));
                copy_async(shared_address(staged), from, piece.present && position >= 0);
            });
            bool answers = tile + own_token >= r.first && tile + own_token < end;
            if (answers)
                copy_async(shared_address(&shared.z[own_token][lane_channel()]),
                           op.z + r.row_at(tile + own_token) * op.stride + value_column(op, head));
            copy_commit();
            copy_wait<0>();
            __syncthreads();
            stage_tokens(op, head, end - tile, shared);
            for_inputs(shared, tile, max(max(tile, r.first), r.end - HISTORY_TOKENS), end,
                       [&](int position, bf16 *staged) {
                           if (piece.present)
                               *reinterpret_cast<uint4 *>(recurrence_entry(&op, history, position) +
                                                          piece.kept_column) =
                                   *reinterpret_cast<uint4 *>(staged);
                       });
            __syncthreads();
#pragma unroll 1
            for (int position = tile; position < min(end, r.first); position++)
                matrix.take<false>(shared.tokens[position - tile], true);
#pragma unroll 1
            for (int position = max(tile, r.first); position < end; position++) {
                matrix.take<true>(shared.tokens[position - tile],
                                  position + 1 < r.end || position + 1 == to_settle);
                if (position + 1 == to_settle)
                    matrix.for_keys(own_slot, op.value_dim, [](float4 *stored, float(&own)[LANE_VALUES]) {
                        __stcs(stored, {own[0], own[1], own[2], own[3]});
                    });
            }
            __syncthreads();
            emit(op, head, r.row_at(tile + own_token), answers, shared);
        }
        if (threadIdx.x == 0)
            history->n_settled = to_settle;
    }
    await_inputs();
#pragma unroll 1
    for (; spare_row < op.at.n_decode_rows;
         pads = is_padding(op, spare_row += gridDim.y * (THREADS / HEAD_LANES)))
        if (pads)
            write_output(op, head, spare_row, {});
}

void cuda_delta_decode(const recurrence_op *op, cudaStream_t stream)
{
    int n_groups = op->at.n_decode_rows ? op->at.groups.count : 0;
    int n_resident = BLOCKS_PER_PROCESSOR * cuda_attribute(cudaDevAttrMultiProcessorCount);
    launch(delta_decode_kernel, dim3(op->n_value_heads, n_groups), THREADS, 0, stream, *op, n_resident);
}
