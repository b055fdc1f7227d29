#include "engine/runner.h"

#include "base/macros.h"
#include "engine/sequence.h"
#include "engine/step_arrays.h"

typedef struct {
    void *host, *device;
} mirrored;

typedef struct {
    int n_groups, n_drafts;
    backend_graph *layers, *draws; /* apart, so that masks can be uploaded between them */
} recorded_step;

/* A prompt token is scored as a draw that is forced to take it. */
typedef struct {
    sample_rule rules[MAX_SCORED_ROWS];
    int32_t positions[MAX_SCORED_ROWS], tokens[MAX_SCORED_ROWS]; /* zeros, and unread */
    token_scores scores[MAX_SCORED_ROWS];
} scored_rows;

struct runner {
    backend *backend;
    model *model;
    step_limits limits;
    int vocab;
    size_t hidden_bytes; /* of one row */
    size_t mask_bytes;
    mirrored inputs, results, scored;
    char *host_hidden;
    logit_edit *edits;
    uint32_t *masks;
    char *host_masks;     /* a step's new ones; an upload from unpinned memory could wait for the layers */
    int32_t *draft_state; /* [last rows | last tokens | each draft's positions], max_groups each */
    VEC(recorded_step) graphs; /* smallest first */
    runner_totals totals;
};

static int max_decode_rows(const step_limits *limits)
{
    return MAX(1, limits->max_groups * (1 + limits->max_drafts));
}

void runner_size_model(const step_limits *limits, model_spec *spec)
{
    spec->drafting = limits->drafting;
    spec->samples = limits->max_groups > 0;
    spec->max_decode_rows = max_decode_rows(limits);
    spec->max_rows = spec->max_decode_rows + limits->max_prompt_tokens;
    spec->max_context = limits->max_context;
}

/* Applies the head to consecutive rows of the hidden state, and draws. */
static void enqueue_draw(const runner *r, int first_row, sample_op op)
{
    model_head(r->model, first_row, op.n_rows);
    op.logits = model_logits(r->model, &op.stride);
    op.vocab = r->vocab;
    op.edits = r->edits;
    r->backend->sample(r->backend, &op);
}

/* Every row's draft KV is first rewritten from the main model's state. Each draft then extends the last
 * accepted row, and draws with the noise that the main model will use for that position. */
static void enqueue_drafts(const runner *r, const step_shape *shape, const step_inputs *in,
                           const step_results *out, const batch *rows)
{
    int n_groups = shape->n_groups;
    draft_accept_op accept = {
        .tokens = in->tokens,
        .sampled = out->sampled,
        .positions = in->positions,
        .next_tokens = in->next_tokens,
        .limits = in->draft_limits,
        .last_rows = r->draft_state,
        .last_tokens = r->draft_state + n_groups,
        .draft_positions = r->draft_state + 2 * n_groups,
        .n_groups = n_groups,
        .group_rows = shape->group_rows,
        .n_drafts = shape->n_drafts,
    };
    if (n_groups)
        r->backend->draft_accept(r->backend, &accept);
    model_store_draft_kv(r->model, rows, in->next_tokens);

    const int32_t *tokens = accept.last_tokens;
    for (int i = 0; i < shape->n_drafts && n_groups; i++) {
        batch one_each = {accept.draft_positions + i * n_groups, in->group_tables, in->pages,
                          .n_decode_rows = n_groups, .group_rows = 1};
        model_draft(r->model, &one_each, tokens, i == 0 ? accept.last_rows : NULL);
        int32_t *drawn = out->drafts + i * n_groups;
        enqueue_draw(r, 0,
                     (sample_op){.rules = in->rules,
                                 .rule_of_row = accept.last_rows,
                                 .positions = one_each.positions,
                                 .position_offset = 2,
                                 .tokens = drawn,
                                 .n_rows = n_groups});
        tokens = drawn;
    }
}

static batch batch_of(const runner *r, const step_shape *shape)
{
    step_inputs in = step_inputs_at(r->inputs.device, shape);
    return (batch){
        .positions = in.positions,
        .tables = in.tables,
        .pages = in.pages,
        .n_decode_rows = step_shape_decode_rows(shape),
        .group_rows = shape->group_rows,
        .n_prompt_rows = shape->n_prompt_rows,
        .n_chunks = shape->n_chunks,
        .chunks = in.chunks,
        .host_chunks = step_inputs_at(r->inputs.host, shape).chunks,
    };
}

/* A step's kernels come in two parts. Each reads the shape and never the step, so a graph of it serves any
 * such step. */
typedef void step_part(const runner *r, const step_shape *shape);

/* Reads no rule and no mask. */
static void enqueue_layers(const runner *r, const step_shape *shape)
{
    batch rows = batch_of(r, shape);
    if (!shape->starting)
        model_forward(r->model, &rows, step_inputs_at(r->inputs.device, shape).tokens);
}

static void enqueue_draws(const runner *r, const step_shape *shape)
{
    step_inputs in = step_inputs_at(r->inputs.device, shape);
    step_results out = step_results_at(r->results.device, shape);
    batch rows = batch_of(r, shape);
    if (rows.n_decode_rows)
        enqueue_draw(r, 0,
                     (sample_op){.rules = in.rules,
                                 .masks = r->masks,
                                 .positions = in.positions,
                                 .position_offset = 1,
                                 .tokens = out.sampled,
                                 .scores = out.scores,
                                 .n_rows = rows.n_decode_rows});
    if (r->limits.drafting)
        enqueue_drafts(r, shape, &in, &out, &rows);
}

/* After the step's own kernels, which leave the prompt rows' final state alone. */
static void enqueue_scorings(const runner *r, const step_shape *shape, step *s)
{
    backend *b = r->backend;
    scored_rows *host = r->scored.host, *device = r->scored.device;
    int piece_rows = max_decode_rows(&r->limits), first = 0;
    for (size_t index = 0; index < s->scorings.count; index++) {
        step_scoring *scoring = &s->scorings.items[index];
        const int32_t *tokens = scoring->seq->tokens.items + scoring->first_position;
        int n = scoring->n_tokens;
        CHECK(first + n <= MAX_SCORED_ROWS && scoring->first_row + n <= shape->n_prompt_rows);
        for (int i = 0; i < n; i++)
            host->rules[first + i] =
                (sample_rule){.top_p = 1, .n_top_logprobs = scoring->n_top_logprobs, .forced = 1 + tokens[i]};
        b->upload(b, device->rules + first, host->rules + first, n * sizeof *host->rules);
        for (int done = 0; done < n; done += piece_rows)
            enqueue_draw(r, step_shape_decode_rows(shape) + scoring->first_row + done,
                         (sample_op){.rules = device->rules + first + done,
                                     .masks = r->masks,
                                     .positions = device->positions,
                                     .tokens = device->tokens,
                                     .scores = device->scores + first + done,
                                     .n_rows = MIN(piece_rows, n - done)});
        b->download(b, host->scores + first, device->scores + first, n * sizeof *host->scores);
        scoring->scores = host->scores + first;
        first += n;
    }
}

static int next_graph_size(int n_groups)
{
    return n_groups + (n_groups < 8 ? n_groups : n_groups < 64 ? 8 : 16);
}

static backend_graph *record(const runner *r, step_part *enqueue, const step_shape *shape, error *err)
{
    r->backend->graph_begin(r->backend);
    enqueue(r, shape);
    return r->backend->graph_end(r->backend, err);
}

static bool record_graphs(runner *r, error *err)
{
    const step_limits *limits = &r->limits;
    for (int size = 1, n_groups = 0; n_groups < limits->max_groups; size = next_graph_size(size)) {
        n_groups = MIN(size, limits->max_groups);
        for (int n_drafts = limits->min_drafts; n_drafts <= limits->max_drafts; n_drafts++) {
            step_shape shape = {.n_groups = n_groups, .group_rows = 1 + n_drafts, .n_drafts = n_drafts};
            backend_graph *layers = record(r, enqueue_layers, &shape, err);
            backend_graph *draws = layers ? record(r, enqueue_draws, &shape, err) : NULL;
            vec_push(&r->graphs, (recorded_step){n_groups, n_drafts, layers, draws});
            if (!draws)
                return false;
        }
    }
    return true;
}

static bool allocate(runner *r, error *err)
{
    backend *b = r->backend;
    const step_limits *limits = &r->limits;
    step_shape largest = {false,
                          limits->max_groups,
                          1 + limits->max_drafts,
                          limits->max_drafts,
                          limits->max_chunks,
                          limits->max_prompt_tokens};
    size_t n_tables = limits->max_groups + limits->max_chunks;
    size_t input_bytes = step_inputs_at(NULL, &largest).fixed_bytes +
                         n_tables * CEIL_DIV(limits->max_context, PAGE_TOKENS) * sizeof(int32_t);
    size_t result_bytes = MAX(1, step_results_at(NULL, &largest).bytes);
    r->inputs = (mirrored){b->alloc_host(b, input_bytes), b->alloc(b, input_bytes)};
    r->results = (mirrored){b->alloc_host(b, result_bytes), b->alloc(b, result_bytes)};
    r->host_hidden = b->alloc_host(b, MAX(limits->max_groups, limits->max_chunks) * r->hidden_bytes);
    r->edits = b->alloc(b, MAX(1, limits->max_edits) * sizeof *r->edits);
    r->draft_state = b->alloc(b, sizeof(int32_t) * MAX(1, limits->max_groups) * (2 + MAX_DRAFTS));
    r->scored = (mirrored){b->alloc_host(b, sizeof(scored_rows)), b->alloc(b, sizeof(scored_rows))};
    size_t n_masks = limits->max_groups ? step_mask_slots(limits) : 1;
    r->masks = b->alloc(b, n_masks * r->mask_bytes);
    r->host_masks = b->alloc_host(b, max_decode_rows(limits) * r->mask_bytes);
    return (r->inputs.host && r->inputs.device && r->results.host && r->results.device && r->host_hidden &&
            r->edits && r->draft_state && r->scored.host && r->scored.device && r->masks && r->host_masks) ||
           FAIL(err, "too little memory on %s for a step's inputs", b->name);
}

/* Loads the prefill kernels, so that the first request does not wait for them. It writes page 0, which is
 * free. */
static bool warm_up(runner *r, error *err)
{
    int32_t tokens[PAGE_TOKENS] = {0}, page = 0;
    sequence seq = {.tokens = {tokens, PAGE_TOKENS, 0}, .n_prompt = PAGE_TOKENS, .pages = {&page, 1, 0}};
    step_chunk chunk = {&seq, 0,
                        MIN(PAGE_TOKENS - 1, MIN(r->limits.max_prompt_tokens, r->limits.max_context))};
    bool ok = runner_run(r, &(step){.chunks = {&chunk, 1, 0}}, err);
    r->totals = (runner_totals){0};
    return ok;
}

runner *runner_open(backend *b, model *m, const model_config *config, const step_limits *limits, bool graphs,
                    error *err)
{
    runner *r = xcalloc(1, sizeof *r);
    r->backend = b;
    r->model = m;
    r->limits = *limits;
    r->vocab = config->vocab;
    r->hidden_bytes = config->width * sizeof(bf16);
    r->mask_bytes = sample_mask_words(r->vocab) * sizeof *r->masks;
    if (allocate(r, err) && (!b->is_gpu || warm_up(r, err)) &&
        (!graphs || !b->graph_begin || record_graphs(r, err)))
        return r;
    runner_close(r);
    return NULL;
}

void runner_close(runner *r)
{
    if (!r)
        return;
    backend *b = r->backend;
    for (size_t i = 0; i < r->graphs.count; i++) {
        b->graph_release(b, r->graphs.items[i].layers);
        b->graph_release(b, r->graphs.items[i].draws);
    }
    vec_free(&r->graphs);
    b->release_host(b, r->inputs.host);
    b->release_host(b, r->results.host);
    b->release_host(b, r->host_hidden);
    b->release(b, r->inputs.device);
    b->release(b, r->results.device);
    b->release_host(b, r->scored.host);
    b->release(b, r->scored.device);
    b->release_host(b, r->host_masks);
    b->release(b, r->masks);
    b->release(b, r->edits);
    b->release(b, r->draft_state);
    free(r);
}

static step_shape shape_of(const runner *r, const step *s)
{
    step_shape shape = {s->starting, (int)s->groups.count, step_group_rows(s),
                        s->n_drafts, (int)s->chunks.count, 0};
    for (size_t i = 0; i < s->chunks.count; i++)
        shape.n_prompt_rows += s->chunks.items[i].n_tokens;
    CHECK(shape.n_groups <= r->limits.max_groups && shape.n_drafts <= r->limits.max_drafts);
    CHECK(shape.n_chunks <= r->limits.max_chunks && shape.n_prompt_rows <= r->limits.max_prompt_tokens);
    CHECK((int)s->edits.count <= r->limits.max_edits && !(shape.starting && shape.n_chunks));
    return shape;
}

/* Graphs are chosen by what the step declares, never by its number of tokens. Pads the shape to fit. */
static recorded_step graphs_for(const runner *r, step_shape *shape)
{
    for (size_t i = 0; i < r->graphs.count && !shape->starting && !shape->n_chunks; i++) {
        const recorded_step *recorded = &r->graphs.items[i];
        if (recorded->n_groups >= shape->n_groups && recorded->n_drafts == shape->n_drafts) {
            shape->n_groups = recorded->n_groups;
            return *recorded;
        }
    }
    return (recorded_step){0};
}

static void upload_inputs(const runner *r, const step_shape *shape, const step *s)
{
    backend *b = r->backend;
    step_inputs in = step_inputs_at(r->inputs.host, shape);
    size_t start = s->restrict_draws ? in.rule_bytes : 0, end = step_inputs_fill(&in, shape, s);
    b->upload(b, (char *)r->inputs.device + start, (char *)r->inputs.host + start, end - start);
    if (s->edits.count)
        b->upload(b, r->edits, s->edits.items, s->edits.count * sizeof *r->edits);
    if (!s->starting)
        return;
    for (size_t i = 0; i < s->groups.count; i++)
        memcpy(r->host_hidden + i * r->hidden_bytes, s->groups.items[i].seq->hidden, r->hidden_bytes);
    b->upload(b, model_hidden(r->model), r->host_hidden, s->groups.count * r->hidden_bytes);
}

/* The rules, which upload_inputs left out, and the masks that are new among theirs. */
static void upload_restrictions(const runner *r, const step_shape *shape, const step *s)
{
    backend *b = r->backend;
    step_inputs in = step_inputs_at(r->inputs.host, shape);
    step_inputs_fill_rules(&in, shape, s);
    b->upload(b, r->inputs.device, r->inputs.host, in.rule_bytes);
    for (size_t i = 0, used = 0; i < s->new_masks.count; i++) {
        mask_slots slots = s->new_masks.items[i];
        size_t offset = slots.first * r->mask_bytes, bytes = slots.count * r->mask_bytes;
        CHECK(used + bytes <= max_decode_rows(&r->limits) * r->mask_bytes);
        memcpy(r->host_masks + used, (const char *)s->masks + offset, bytes);
        b->upload(b, (char *)r->masks + offset, r->host_masks + used, bytes);
        used += bytes;
    }
}

static void launch(const runner *r, backend_graph *graph, step_part *enqueue, const step_shape *shape)
{
    if (graph)
        r->backend->graph_launch(r->backend, graph);
    else
        enqueue(r, shape);
}

static bool ends_prompt(const step_chunk *chunk)
{
    return chunk->first_position + chunk->n_tokens == chunk->seq->n_prompt;
}

static bool download(const runner *r, const step_shape *shape, step *s, error *err)
{
    backend *b = r->backend;
    step_results results = step_results_at(r->results.host, shape);
    if (results.bytes)
        b->download(b, r->results.host, r->results.device, results.bytes);
    const char *hidden = (const char *)model_hidden(r->model);
    for (size_t i = 0, end_row = step_shape_decode_rows(shape); i < s->chunks.count; i++) {
        end_row += s->chunks.items[i].n_tokens;
        if (ends_prompt(&s->chunks.items[i]))
            b->download(b, r->host_hidden + i * r->hidden_bytes, hidden + (end_row - 1) * r->hidden_bytes,
                        r->hidden_bytes);
    }
    if (!b->finish(b, err))
        return false;
    step_results_read(&results, shape, s);
    for (size_t i = 0; i < s->chunks.count; i++)
        if (ends_prompt(&s->chunks.items[i]))
            memcpy(s->chunks.items[i].seq->hidden, r->host_hidden + i * r->hidden_bytes, r->hidden_bytes);
    return true;
}

bool runner_run(runner *r, step *s, error *err)
{
    step_shape shape = shape_of(r, s);
    recorded_step graphs = graphs_for(r, &shape);
    upload_inputs(r, &shape, s);
    launch(r, graphs.layers, enqueue_layers, &shape);
    if (s->restrict_draws) {
        s->restrict_draws(s);
        upload_restrictions(r, &shape, s);
    }
    launch(r, graphs.draws, enqueue_draws, &shape);
    enqueue_scorings(r, &shape, s);
    r->totals.n_steps++;
    r->totals.n_graph_steps += graphs.layers != NULL;
    return download(r, &shape, s, err);
}

runner_totals runner_get_totals(const runner *r)
{
    return r->totals;
}
