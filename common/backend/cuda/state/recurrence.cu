/* Gated linear attention. A block takes one head of one run, with the head's matrix in its registers. Warps
 * prepare and finish a tile of tokens side by side; only the scan between goes token by token. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int DIM = MAX_RECURRENT_DIM, LANE_CHANNELS = DIM / WARP;
constexpr int COLUMN_LANES = 4, LANE_KEYS = DIM / COLUMN_LANES; /* lanes that share a column of the matrix */
constexpr int THREADS = DIM * COLUMN_LANES, TILE_TOKENS = THREADS / WARP;

/* Channels past a head's size are zeros. */
struct alignas(16) staged_token {
    float query[DIM], key[DIM], value[DIM]; /* the scan leaves its results in `value` */
    float kept, strength;
};

struct run {
    int first_row, n_rows, last_settling;
};

DEVICE float silu(float x)
{
    return x * sigmoid(x);
}

/* No rows if another block has them. */
DEVICE run run_of_block(const recurrence_op &op)
{
    const row_places &at = op.at;
    int index = (int)blockIdx.x - op.n_chunks;
    if (index < 0) {
        prompt_chunk chunk = op.chunks[blockIdx.x];
        int first = at.n_decode_rows + chunk.first_row;
        return {first, chunk.n_rows, first + chunk.n_rows - 1};
    }
    int first = index * at.group_rows, end = first + 1;
    if (at.positions[first] == NO_POSITION || rows_are_one_run(&at, first, first - 1))
        return {first, 0, 0};
    while (rows_are_one_run(&at, first, end))
        end++;
    return {first, end - first, (end - 1) / at.group_rows * at.group_rows};
}

DEVICE bf16 *output_of(const recurrence_op &op, int64_t row)
{
    return op.out + (row * op.n_value_heads + blockIdx.y) * op.value_dim;
}

DEVICE void clear_padding(const recurrence_op &op, int first_row)
{
    for (int row = first_row; row < min(first_row + op.at.group_rows, op.at.n_decode_rows); row++)
        if (op.at.positions[row] == NO_POSITION && (int)threadIdx.x < op.value_dim)
            output_of(op, row)[threadIdx.x] = 0;
}

/* A warp's work. A `length` of 0 leaves the channels' own. */
DEVICE void convolve(const recurrence_op &op, const bf16 *const (&window)[MAX_CONV_WIDTH], int column, int n,
                     float length, float *out)
{
    float items[LANE_CHANNELS], squares = 0;
    unrolled<LANE_CHANNELS>([&](int i) {
        int channel = i * WARP + threadIdx.x % WARP;
        float sum = 0;
        unrolled<MAX_CONV_WIDTH>([&](int tap) {
            if (window[tap] && channel < n)
                sum = fmaf(op.convolution[(column + channel) * op.conv_width + tap],
                           bf16_to_float(window[tap][column + channel]), sum);
        });
        items[i] = silu(sum);
        squares = fmaf(items[i], items[i], squares);
    });
    float factor = length > 0 ? length * rsqrtf(warp_sum(squares) + RECURRENT_LENGTH_EPS) : 1;
    unrolled<LANE_CHANNELS>([&](int i) { out[i * WARP + threadIdx.x % WARP] = items[i] * factor; });
}

DEVICE void stage(const recurrence_op &op, int row, int position, staged_token &token)
{
    auto inputs_at = [&](int at) {
        return reinterpret_cast<const bf16 *>(ring_read(&op.at, &op.inputs, row, at));
    };
    const bf16 *window[MAX_CONV_WIDTH], *own = inputs_at(position);
    unrolled<MAX_CONV_WIDTH>([&](int tap) {
        int at = position + 1 - op.conv_width + tap;
        window[tap] = tap < op.conv_width && at >= 0 ? inputs_at(at) : nullptr;
    });
    recurrence_columns columns = recurrence_columns_of(&op, blockIdx.y);
    convolve(op, window, columns.q, op.key_dim, rsqrtf((float)op.key_dim), token.query);
    convolve(op, window, columns.k, op.key_dim, 1, token.key);
    convolve(op, window, columns.v, op.value_dim, 0, token.value);
    if (threadIdx.x % WARP == 0) {
        token.kept =
            expf(op.decay[blockIdx.y] * softplus(bf16_to_float(own[columns.a]) + op.decay_bias[blockIdx.y]));
        token.strength = sigmoid(bf16_to_float(own[columns.b]));
    }
}

/* A column's lanes take four keys each in turn, so that their reads of shared memory do not collide. */
DEVICE int key_of(int item)
{
    return (item / 4 * COLUMN_LANES + threadIdx.x % COLUMN_LANES) * 4 + item % 4;
}

DEVICE float read_column(const float (&column)[LANE_KEYS], const float *vector)
{
    float sums[4] = {};
    unrolled<LANE_KEYS>([&](int i) { sums[i % 4] = fmaf(column[i], vector[key_of(i)], sums[i % 4]); });
    return warp_sum<COLUMN_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

DEVICE void take_token(float (&column)[LANE_KEYS], staged_token &token)
{
    float *value = &token.value[threadIdx.x / COLUMN_LANES], wanted = *value;
    float change = token.strength * (wanted - token.kept * read_column(column, token.key));
    unrolled<LANE_KEYS>(
        [&](int i) { column[i] = fmaf(token.key[key_of(i)], change, column[i] * token.kept); });
    float result = read_column(column, token.query);
    if (threadIdx.x % COLUMN_LANES == 0)
        *value = result;
}

template <bool STORES> DEVICE void move_column(const recurrence_op &op, int row, float (&column)[LANE_KEYS])
{
    int channel = threadIdx.x / COLUMN_LANES;
    unrolled<LANE_KEYS / 4>([&](int four) {
        int key = key_of(4 * four), slot = (blockIdx.y * op.key_dim + key) / KEYS_IN_SLOT;
        if (key >= op.key_dim || channel >= op.value_dim)
            return;
        float *items = reinterpret_cast<float *>(state_slot(&op.at, &op.matrices, row, slot)) +
                       key % KEYS_IN_SLOT * op.value_dim + channel;
        unrolled<4>([&](int i) {
            if (STORES)
                items[i * op.value_dim] = column[4 * four + i];
            else
                column[4 * four + i] = items[i * op.value_dim];
        });
    });
}

DEVICE void emit(const recurrence_op &op, int64_t row, const float *results)
{
    const bf16 *gates = op.z + row * (op.inputs.fresh_bytes / sizeof(bf16)) + blockIdx.y * op.value_dim;
    float squares = 0;
    for (int i = threadIdx.x % WARP; i < op.value_dim; i += WARP)
        squares = fmaf(results[i], results[i], squares);
    float factor = rsqrtf(warp_sum(squares) / (float)op.value_dim + op.eps);
    for (int i = threadIdx.x % WARP; i < op.value_dim; i += WARP)
        output_of(op, row)[i] =
            bf16_from_float(op.norm[i] * (results[i] * factor) * silu(bf16_to_float(gates[i])));
}

static __global__ void __launch_bounds__(THREADS) recurrence_kernel(const __grid_constant__ recurrence_op op)
{
    __shared__ staged_token tokens[TILE_TOKENS];
    await_inputs();
    run r = run_of_block(op);
    clear_padding(op, r.first_row);
    if (!r.n_rows)
        return;
    auto *n_settled = reinterpret_cast<int32_t *>(state_slot(&op.at, &op.settled, r.first_row, blockIdx.y));
    int first = op.at.positions[r.first_row], end = first + r.n_rows, warp = warp_index();
    int last_settling = first + r.last_settling - r.first_row;
    float column[LANE_KEYS] = {};
    if (first > 0)
        move_column<false>(op, r.first_row, column);
    for (int tile = recurrence_resumes_at(first, *n_settled); tile < end; tile += TILE_TOKENS) {
        int position = tile + warp, row = r.first_row + max(0, position - first);
        if (position < end)
            stage(op, row, position, tokens[warp]);
        __syncthreads();
        for (int i = 0; i < min(TILE_TOKENS, end - tile); i++) {
            take_token(column, tokens[i]);
            if (tile + i == last_settling)
                move_column<true>(op, r.first_row, column);
        }
        __syncthreads();
        if (position >= first && position < end)
            emit(op, row, tokens[warp].value);
        __syncwarp();
    }
    if (threadIdx.x == 0)
        *n_settled = last_settling + 1;
}

void cuda_recurrence(const recurrence_op *op, cudaStream_t stream)
{
    int n_groups = op->at.n_decode_rows ? op->at.n_decode_rows / op->at.group_rows : 0;
    launch(recurrence_kernel, dim3(op->n_chunks + n_groups, op->n_value_heads), THREADS, 0, stream, *op);
}
