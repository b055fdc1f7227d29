/* Gated linear attention with its ring, and gates. */
#include "tests/kernels/harness.h"

enum {
    N_TOKENS = 45,
    STATE_PAGES = 40,
    N_LAYERS = 2,
    PIECE_BYTES = 9008,
    GROUP_ROWS = MAX_GROUP_ROWS,
    MAX_ROWS = 64
};

typedef struct {
    int n_key_heads, n_value_heads, key_dim, value_dim, conv_width;
} shape;

static const shape SHAPES[] = {{1, 2, 128, 128, 4}, {2, 6, 24, 40, 3}};

/* Two sequences with the same tokens, whose state pages are scattered and start as NaN. */
typedef struct {
    rig *rig;
    recurrence_op op;
    int z_width, stride;
    tensor inputs; /* [N_TOKENS true tokens | as many wrong drafts, z | the ring's row] */
    tensor convolution, decay, decay_bias, norm;
    tensor results[2];
} scene;

static state_slots take_slots(int *n_pieces, int count, int slot_bytes)
{
    int in_piece = PIECE_BYTES / slot_bytes, first = *n_pieces * in_piece;
    *n_pieces += CEIL_DIV(count, in_piece);
    assert_true(*n_pieces <= STATE_PAGES * N_LAYERS);
    return (state_slots){slot_bytes, first};
}

static scene scene_for(rig *r, shape sh)
{
    scene s = {.rig = r, .z_width = sh.n_value_heads * sh.value_dim};
    int n_channels = 2 * sh.n_key_heads * sh.key_dim + s.z_width, n_pieces = 0;
    s.stride = s.z_width + n_channels + 2 * ROUND_UP(sh.n_value_heads, WIDTH_ALIGN);
    s.inputs = tensor_random_bf16(r, (size_t)2 * N_TOKENS * s.stride, 2);
    s.convolution = tensor_random_f32(r, (size_t)n_channels * sh.conv_width, 1);
    s.decay = tensor_poisoned(r, sh.n_value_heads, DTYPE_F32);
    for (int head = 0; head < sh.n_value_heads; head++)
        tensor_set(&s.decay, head, -0.05f * (float)(1 + head));
    tensor_upload(r, &s.decay);
    s.decay_bias = tensor_random_f32(r, sh.n_value_heads, 1);
    s.norm = tensor_random_f32(r, sh.value_dim, 2);
    for (size_t i = 0; i < COUNT_OF(s.results); i++)
        s.results[i] = tensor_poisoned(r, (size_t)N_TOKENS * s.z_width, DTYPE_BF16);
    tensor pool =
        tensor_poisoned(r, (size_t)N_LAYERS * 2 * STATE_PAGES * PIECE_BYTES / sizeof(float), DTYPE_F32);
    s.op = (recurrence_op){
        .at = {.store = {pool.device, N_LAYERS, 2 * STATE_PAGES, PIECE_BYTES},
               .pages = rig_upload(r, rig_shuffled(r, 2 * STATE_PAGES), sizeof(int32_t) * 2 * STATE_PAGES),
               .group_rows = GROUP_ROWS},
        .inputs = {.fresh_bytes = s.stride * (int)sizeof(bf16), .n_slots = RECURRENT_RING_SLOTS},
        .convolution = s.convolution.device,
        .decay = s.decay.device,
        .decay_bias = s.decay_bias.device,
        .norm = s.norm.device,
        .n_key_heads = sh.n_key_heads,
        .n_value_heads = sh.n_value_heads,
        .key_dim = sh.key_dim,
        .value_dim = sh.value_dim,
        .conv_width = sh.conv_width,
        .eps = 1e-6f};
    s.op.inputs.slots =
        take_slots(&n_pieces, RECURRENT_RING_SLOTS, (s.stride - s.z_width) * (int)sizeof(bf16));
    s.op.matrices = take_slots(&n_pieces, sh.n_value_heads * sh.key_dim / KEYS_IN_SLOT,
                               KEYS_IN_SLOT * sh.value_dim * (int)sizeof(float));
    s.op.settled = take_slots(&n_pieces, sh.n_value_heads, 16);
    return s;
}

/* `n_true` of a sequence's tokens, then wrong drafts, then padding up to `n_rows`. */
typedef struct {
    int sequence, first_position, n_true, n_wrong, n_rows;
} stretch;

/* One pass of generated rows, then a chunk of a prompt. Results go to their sequence's. */
static void run_pass(const scene *s, stretch generated, stretch prompt)
{
    rig *r = s->rig;
    int32_t positions[MAX_ROWS], tables[MAX_ROWS];
    int n_rows = generated.n_rows + prompt.n_rows;
    bf16 *in = rig_host(r, (size_t)n_rows * s->stride, sizeof *in);
    for (int row = 0; row < n_rows; row++) {
        const stretch *own = row < generated.n_rows ? &generated : &prompt;
        int i = own == &prompt ? row - generated.n_rows : row, position = own->first_position + i;
        positions[row] = i < own->n_true + own->n_wrong ? position : NO_POSITION;
        tables[row] = (1 + own->sequence) * STATE_PAGES;
        size_t token = i < own->n_true ? position : N_TOKENS + position % N_TOKENS;
        memcpy(in + row * s->stride, (bf16 *)s->inputs.host + token * s->stride, s->stride * sizeof *in);
    }
    tensor out = tensor_poisoned(r, (size_t)n_rows * s->z_width, DTYPE_BF16);
    recurrence_op op = s->op;
    op.at.positions = rig_upload(r, positions, n_rows * sizeof *positions);
    op.at.tables = rig_upload(r, tables, n_rows * sizeof *tables);
    op.at.n_rows = n_rows, op.at.n_decode_rows = generated.n_rows, op.n_chunks = prompt.n_rows > 0;
    op.chunks =
        rig_upload(r, &(prompt_chunk){0, prompt.n_rows, prompt.first_position, 0}, sizeof(prompt_chunk));
    op.z = rig_upload(r, in, sizeof *in * n_rows * s->stride);
    op.inputs.fresh = (const char *)(op.z + s->z_width);
    op.out = out.device;
    r->b->recurrence(r->b, &op);
    r->b->ring_write(r->b, &(ring_write_op){op.at, op.inputs});
    tensor_download(r, &out);
    for (size_t row = 0; row < (size_t)n_rows; row++) {
        const bf16 *result = (bf16 *)out.host + row * s->z_width;
        for (int i = 0; i < s->z_width && positions[row] == NO_POSITION; i++)
            assert_int_equal(result[i], 0);
        if (positions[row] != NO_POSITION && positions[row] < N_TOKENS)
            memcpy((bf16 *)s->results[tables[row] / STATE_PAGES - 1].host + positions[row] * s->z_width,
                   result, s->z_width * sizeof *result);
    }
}

static double plain_sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static double input_at(const scene *s, int position, int column)
{
    return position < 0 ? 0 : tensor_at(&s->inputs, (size_t)position * s->stride + s->z_width + column);
}

/* Returns the length of the channels. */
static double plain_convolve(const scene *s, int position, int column, int n, double *out)
{
    double squares = 1e-6;
    for (int i = 0, width = s->op.conv_width; i < n; i++) {
        double sum = 0;
        for (int tap = 0; tap < width; tap++)
            sum += tensor_at(&s->convolution, (column + i) * width + tap) *
                   input_at(s, position + 1 - width + tap, column + i);
        out[i] = sum * plain_sigmoid(sum);
        squares += out[i] * out[i];
    }
    return sqrt(squares);
}

static void plain_token(const scene *s, int head, int position, double *memory, double *out)
{
    const recurrence_op *op = &s->op;
    int n_keys = op->key_dim, n = op->value_dim, all_keys = op->n_key_heads * n_keys;
    int key_head = head * op->n_key_heads / op->n_value_heads, a = 2 * all_keys + s->z_width + head;
    double q[MAX_RECURRENT_DIM], k[MAX_RECURRENT_DIM], v[MAX_RECURRENT_DIM], squares = 0;
    double q_length = plain_convolve(s, position, key_head * n_keys, n_keys, q) * sqrt(n_keys);
    double k_length = plain_convolve(s, position, all_keys + key_head * n_keys, n_keys, k);
    plain_convolve(s, position, 2 * all_keys + head * n, n, v);
    double kept = exp(tensor_at(&s->decay, head) *
                      log1p(exp(input_at(s, position, a) + tensor_at(&s->decay_bias, head))));
    double strength = plain_sigmoid(input_at(s, position, a + ROUND_UP(op->n_value_heads, WIDTH_ALIGN)));
    for (int j = 0; j < n; j++, memory += n_keys) {
        double known = 0;
        for (int i = 0; i < n_keys; i++)
            known += (memory[i] *= kept) * k[i] / k_length;
        for (int i = 0; i < n_keys; i++)
            out[j] += (memory[i] += k[i] / k_length * strength * (v[j] - known)) * q[i] / q_length;
        squares += out[j] * out[j];
    }
    for (int j = 0; j < n; j++) {
        double z = tensor_at(&s->inputs, (size_t)position * s->stride + head * n + j);
        out[j] *= tensor_at(&s->norm, j) / sqrt(squares / n + op->eps) * z * plain_sigmoid(z);
    }
}

static void a_prompt_matches_the_plain_twin(void **state)
{
    for (const shape *sh = SHAPES; sh < SHAPES + COUNT_OF(SHAPES); sh++) {
        scene s = scene_for(rig_start(state, NULL), *sh);
        run_pass(&s, (stretch){0}, (stretch){0, 0, N_TOKENS, 0, N_TOKENS});
        double *expected = rig_host(s.rig, s.results[0].count, sizeof *expected);
        for (int head = 0; head < sh->n_value_heads; head++) {
            double *memory = rig_host(s.rig, (size_t)sh->key_dim * sh->value_dim, sizeof *memory);
            for (int position = 0; position < N_TOKENS; position++)
                plain_token(&s, head, position, memory,
                            expected + position * s.z_width + head * sh->value_dim);
        }
        assert_close(&s.results[0], 0, expected, s.results[0].count, BF16_TOLERANCE);
    }
}

/* One sequence is a prompt in chunks. The other is generated beside it, with drafts of which any number are
 * wrong, and now and then replayed in several groups. */
static void chunks_drafts_and_replays_give_the_same_bits(void **state)
{
    for (const shape *sh = SHAPES; sh < SHAPES + COUNT_OF(SHAPES); sh++) {
        scene s = scene_for(rig_start(state, NULL), *sh), whole = scene_for(s.rig, *sh);
        whole.inputs = s.inputs;
        whole.op.convolution = s.op.convolution, whole.op.decay_bias = s.op.decay_bias,
        whole.op.norm = s.op.norm;
        run_pass(&whole, (stretch){0}, (stretch){0, 0, N_TOKENS, 0, N_TOKENS});
        for (int turn = 0, generated = 0, prompted = 0; generated < N_TOKENS || prompted < N_TOKENS; turn++) {
            int n_true = MIN(turn == 6 ? 2 * GROUP_ROWS + 2 : 1 + turn % GROUP_ROWS, N_TOKENS - generated);
            int n_rows = ROUND_UP(n_true, GROUP_ROWS),
                n_chunk = MIN(turn % 3 ? turn : 0, N_TOKENS - prompted);
            run_pass(&s,
                     (stretch){0, generated, n_true, turn == 2 ? 1 : n_rows - n_true, n_rows + GROUP_ROWS},
                     (stretch){1, prompted, n_chunk, 0, n_chunk});
            generated += n_true, prompted += n_chunk;
        }
        for (size_t i = 0; i < COUNT_OF(s.results); i++)
            assert_same_bits(&s.results[i], 0, &whole.results[0], 0, s.results[i].count);
    }
}

static void gates_scale_each_channel_or_a_whole_row(void **state)
{
    enum { N_ROWS = 3, WIDTH = 1032, STRIDE = WIDTH + 8 };
    rig *r = rig_start(state, NULL);
    for (int one_gate = 0; one_gate < 2; one_gate++) {
        tensor rows = tensor_random_bf16(r, N_ROWS * WIDTH, 1),
               gates = tensor_random_bf16(r, N_ROWS * STRIDE, 4);
        double expected[N_ROWS * WIDTH];
        for (size_t i = 0; i < rows.count; i++)
            expected[i] = tensor_at(&rows, i) *
                          plain_sigmoid(tensor_at(&gates, i / WIDTH * STRIDE + (one_gate ? 0 : i % WIDTH)));
        r->b->gate(r->b, &(gate_op){rows.device, gates.device, N_ROWS, WIDTH, STRIDE, one_gate});
        tensor_download(r, &rows);
        assert_close(&rows, 0, expected, rows.count, BF16_TOLERANCE);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_matches_the_plain_twin),
        cmocka_unit_test(chunks_drafts_and_replays_give_the_same_bits),
        cmocka_unit_test(gates_scale_each_channel_or_a_whole_row),
    };
    return run_kernel_tests(tests);
}
