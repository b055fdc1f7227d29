/* Gated linear attention, a token at a time. Each thread takes one head of one sequence. */
#include "backend/cpu/cpu.h"

typedef struct {
    int first_row, n_rows;
    int last_settling; /* row */
} run;

typedef struct {
    const recurrence_op *op;
    const run *runs;
} recurrence_job;

/* A head's query, key or value. */
typedef struct {
    int column, n;
    float taps[MAX_CONV_WIDTH][MAX_RECURRENT_DIM];
    float items[MAX_RECURRENT_DIM];
} channels;

/* One head on its way through a run. */
typedef struct {
    const cpu_kernels *k;
    const recurrence_op *op;
    int head, first_row;
    recurrence_columns columns;
    float *matrix; /* [key_dim, value_dim] */
    channels query, key, value;
} scan;

static void open_channels(const recurrence_op *op, channels *c, int column, int n)
{
    c->column = column;
    c->n = n;
    for (int i = 0; i < n; i++)
        for (int tap = 0; tap < op->conv_width; tap++)
            c->taps[tap][i] = op->convolution[(column + i) * op->conv_width + tap];
}

/* `window` is NULL before position 0. A `length` of 0 leaves the channels' own. */
static void convolve(const scan *s, const bf16 *const *window, channels *c, float length)
{
    memset(c->items, 0, sizeof c->items);
    for (int tap = 0; tap < s->op->conv_width; tap++)
        if (window[tap])
            s->k->add_products(c->items, c->taps[tap], window[tap] + c->column, c->n);
    s->k->silu(c->items, c->n);
    if (length > 0)
        s->k->shift_divide(c->items, c->items, 0,
                           sqrtf(s->k->dot(c->items, c->items, c->n) + RECURRENT_LENGTH_EPS) / length, c->n);
}

/* `row` is that of the token, or for one that is repeated the run's first. The result is left in the value.
 */
static void take_token(scan *s, int row, int position)
{
    const recurrence_op *op = s->op;
    const bf16 *window[MAX_CONV_WIDTH] = {0},
               *in = (const bf16 *)ring_read(&op->at, &op->inputs, row, position);
    for (int tap = 0, at = position + 1 - op->conv_width; tap < op->conv_width; tap++, at++)
        window[tap] = at < 0 ? NULL : (const bf16 *)ring_read(&op->at, &op->inputs, row, at);
    convolve(s, window, &s->query, 1 / sqrtf((float)op->key_dim));
    convolve(s, window, &s->key, 1);
    convolve(s, window, &s->value, 0);
    float pace = softplus(bf16_to_float(in[s->columns.a]) + op->decay_bias[s->head]);
    s->k->correct_matrix(&(matrix_correction){
        s->matrix, s->value.items, s->key.items, s->query.items, exponential(op->decay[s->head] * pace),
        sigmoid(bf16_to_float(in[s->columns.b])), op->key_dim, op->value_dim});
}

static void emit_token(scan *s, size_t row)
{
    const recurrence_op *op = s->op;
    int n = op->value_dim;
    float *result = s->value.items, gates[MAX_RECURRENT_DIM];
    s->k->rms_norm(result, result, op->norm, op->eps, n);
    s->k->widen(gates, op->z + row * (op->inputs.fresh_bytes / sizeof(bf16)) + s->head * n, n);
    s->k->silu(gates, n);
    for (int i = 0; i < n; i++)
        result[i] *= gates[i];
    s->k->narrow(op->out + (row * op->n_value_heads + s->head) * n, result, n);
}

static void move_matrix(const scan *s, bool stores)
{
    const recurrence_op *op = s->op;
    int n_slots = op->key_dim / KEYS_IN_SLOT;
    for (int i = 0; i < n_slots; i++) {
        void *stored = state_slot(&op->at, &op->matrices, s->first_row, s->head * n_slots + i);
        void *own = s->matrix + i * KEYS_IN_SLOT * op->value_dim;
        memcpy(stores ? stored : own, stores ? own : stored, op->matrices.slot_bytes);
    }
}

static void scan_run(cpu_worker *w, const void *argument, int item)
{
    const recurrence_job *job = argument;
    const recurrence_op *op = job->op;
    run r = job->runs[item / op->n_value_heads];
    int head = item % op->n_value_heads, first = op->at.positions[r.first_row];
    size_t n_items = (size_t)op->key_dim * op->value_dim;
    scan s = {w->kernels,
              op,
              head,
              r.first_row,
              recurrence_columns_of(op, head),
              worker_scratch(w, SCRATCH_SUMS, n_items, sizeof(float))};
    open_channels(op, &s.query, s.columns.q, op->key_dim);
    open_channels(op, &s.key, s.columns.k, op->key_dim);
    open_channels(op, &s.value, s.columns.v, op->value_dim);
    int32_t *n_settled = (int32_t *)state_slot(&op->at, &op->settled, r.first_row, head);
    if (first == 0)
        memset(s.matrix, 0, n_items * sizeof(float));
    else
        move_matrix(&s, false);
    for (int position = recurrence_resumes_at(first, *n_settled); position < first; position++)
        take_token(&s, r.first_row, position);
    for (int row = r.first_row; row < r.first_row + r.n_rows; row++) {
        take_token(&s, row, op->at.positions[row]);
        emit_token(&s, row);
        if (row == r.last_settling) {
            move_matrix(&s, true);
            *n_settled = op->at.positions[row] + 1;
        }
    }
}

void cpu_recurrence(backend *b, const recurrence_op *op)
{
    CHECK(MAX(op->key_dim, op->value_dim) <= MAX_RECURRENT_DIM && op->conv_width <= MAX_CONV_WIDTH);
    size_t width = (size_t)op->n_value_heads * op->value_dim;
    run *runs = scratch_get(&cpu_of(b)->plan, op->at.n_rows, sizeof *runs);
    int n_runs = 0;
    for (int row = 0; row < op->at.n_rows; row++) {
        if (op->at.positions[row] == NO_POSITION) {
            memset(op->out + row * width, 0, width * sizeof *op->out);
            continue;
        }
        if (!n_runs || !rows_are_one_run(&op->at, row, row - 1))
            runs[n_runs++] = (run){row, 0, row};
        runs[n_runs - 1].n_rows++;
        if (recurrence_settles(&op->at, row))
            runs[n_runs - 1].last_settling = row;
    }
    size_t run_ns = (size_t)op->at.n_rows / MAX(n_runs, 1) * op->key_dim * op->value_dim / 2;
    cpu_run(b, n_runs * op->n_value_heads, run_ns, scan_run, &(recurrence_job){op, runs});
}

static void gate_row(cpu_worker *w, const void *job, int row)
{
    (void)w;
    const gate_op *op = job;
    bf16 *items = op->rows + (size_t)row * op->width;
    const bf16 *gates = op->gates + (size_t)row * op->gate_stride;
    for (int i = 0; i < op->width; i++)
        items[i] =
            bf16_from_float(bf16_to_float(items[i]) * sigmoid(bf16_to_float(gates[op->one_gate ? 0 : i])));
}

void cpu_gate(backend *b, const gate_op *op)
{
    cpu_run(b, op->n_rows, (size_t)op->width * 8, gate_row, op);
}
