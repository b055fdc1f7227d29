#include "engine/runner_state.h"

/* What the leader tells the other ranks. The inputs follow. */
typedef struct {
    enum { ORDER_STEP, ORDER_SERVE, ORDER_STOP } kind;
    step_shape shape;
    size_t input_bytes;
} step_order;

void runner_size_model(const step_limits *limits, model_spec *spec)
{
    spec->samples = limits->max_groups > 0;
    spec->max_head_rows = max_head_rows(limits);
    spec->max_decode_rows = MAX(1, step_max_decode_rows(limits));
    spec->max_rows = spec->max_decode_rows + limits->max_prompt_tokens;
    spec->max_context = limits->max_context;
    spec->drafter.max_orders = limits->max_groups;
    spec->max_decode_rows = MAX(spec->max_decode_rows, limits->max_groups * limits->block_rows);
    spec->max_rows = MAX(spec->max_rows, spec->max_decode_rows);
}

static void enqueue_part(const runner *r, const graph_key *key)
{
    step_shape shape = {.n_groups = key->n_groups,
                        .n_drawing_rows = key->n_rows,
                        .max_group_rows = key->max_group_rows,
                        .shares_prefixes = key->shares_prefixes,
                        .has_shifts = r->limits.takes_images,
                        .sliding = r->limits.sliding};
    if (key->kind == STEP_LAYERS)
        enqueue_layers(r, &shape);
    else if (key->kind == STEP_DRAWS)
        enqueue_draws(r, &shape);
    else
        enqueue_drafts(r, key->first_draft, key->n_rows);
}

static graph_key key_of(step_part kind, const step_shape *shape)
{
    return (graph_key){.kind = kind,
                       .n_rows = shape->n_drawing_rows,
                       .n_groups = shape->n_groups,
                       .max_group_rows = shape->max_group_rows,
                       .shares_prefixes = kind == STEP_LAYERS && shape->shares_prefixes};
}

/* It goes by what the step declares, never by its number of tokens. */
static bool fits_graphs(const runner *r, const step_shape *shape)
{
    return r->uses_graphs && !shape->starting && step_shape_only_draws(shape);
}

static int next_power_of_two(int n)
{
    return n > 1 ? 2 << (31 - __builtin_clz(n - 1)) : 1;
}

/* Empty groups cost next to nothing, so their number is rounded more coarsely than that of rows. */
static void pad_for_graphs(const step_limits *limits, step_shape *shape)
{
    bool is_plain = shape->max_group_rows == 1;
    shape->n_drawing_rows = MIN(step_padded_rows(shape->n_drawing_rows),
                                is_plain ? limits->max_groups : limits->max_drawing_rows);
    shape->n_groups = MIN(MIN(next_power_of_two(shape->n_groups), limits->max_groups), shape->n_drawing_rows);
    shape->max_group_rows = is_plain ? 1 : MAX_GROUP_ROWS;
}

/* Those with drafts are too many, and wait for their first use. */
static bool record_plain_steps(runner *r, error *err)
{
    for (step_shape shape = {.max_group_rows = 1}; shape.n_groups < r->limits.max_groups;) {
        shape.n_drawing_rows = ++shape.n_groups;
        pad_for_graphs(&r->limits, &shape);
        if (!graphs_record(&r->graphs, r, key_of(STEP_LAYERS, &shape), err) ||
            !graphs_record(&r->graphs, r, key_of(STEP_DRAWS, &shape), err))
            return false;
    }
    return true;
}

static bool allocate_drafting(runner *r)
{
    backend *b = r->backend;
    size_t n = r->limits.max_groups;
    int32_t *all = b->alloc(b, sizeof *all * MAX(1, n * (4 + ROPE_AXES + r->limits.max_drafts)));
    if (!all)
        return false;
    r->drafts = (draft_starts){.rows = all,
                               .tokens = all + n,
                               .tables = all + 2 * n,
                               .limits = all + 3 * n,
                               .shifts = all + 4 * n,
                               .positions = all + (4 + ROPE_AXES) * n,
                               .max_drafts = r->limits.max_drafts,
                               .stride = (int)n};
    return true;
}

static bool allocate(runner *r, error *err)
{
    backend *b = r->backend;
    const step_limits *limits = &r->limits;
    int n_copies = limits->max_chunks * limits->n_state_pages;
    step_shape largest = {.n_groups = limits->max_groups,
                          .n_drawing_rows = limits->max_drawing_rows,
                          .n_replay_groups = step_max_decode_rows(limits),
                          .n_replay_rows = limits->max_replay_rows,
                          .n_replays = limits->max_groups,
                          .sliding = limits->sliding,
                          .n_chunks = limits->max_chunks,
                          .n_prompt_rows = limits->max_prompt_tokens,
                          .has_shifts = limits->takes_images,
                          .n_features = limits->takes_images,
                          .n_restored = n_copies,
                          .n_saved = limits->max_groups * limits->n_state_pages,
                          .has_snapshots = true};
    size_t n_tables = limits->max_groups + limits->max_chunks;
    size_t input_bytes =
        step_inputs_at(NULL, &largest).fixed_bytes +
        n_tables * (CEIL_DIV(limits->max_context, PAGE_TOKENS) + 3 * limits->n_state_pages) * sizeof(int32_t);
    size_t result_bytes = MAX(1, step_results_at(NULL, &largest, limits).bytes);
    r->inputs = (mirrored){b->alloc_host(b, input_bytes), b->alloc(b, input_bytes)};
    r->results = (mirrored){b->alloc_host(b, result_bytes), b->alloc(b, result_bytes)};
    r->host_hidden = b->alloc_host(b, MAX(limits->max_groups, limits->max_chunks) * r->hidden_bytes);
    r->edits = b->alloc(b, sizeof *r->edits * MAX_RULE_EDITS * MAX(1, limits->max_drawing_rows));
    r->scored = (mirrored){b->alloc_host(b, sizeof(scored_rows)), b->alloc(b, sizeof(scored_rows))};
    size_t n_masks = limits->max_groups ? step_mask_slots(limits) : 1;
    r->masks = b->alloc(b, n_masks * r->mask_bytes);
    r->host_masks = b->alloc_host(b, MAX(1, limits->max_drawing_rows) * r->mask_bytes);
    r->features = b->alloc(b, MAX(1, r->n_planes * r->plane_items) * sizeof *r->features);
    return (r->features && r->inputs.host && r->inputs.device && r->results.host && r->results.device &&
            r->host_hidden && r->edits && allocate_drafting(r) && r->scored.host && r->scored.device &&
            r->masks && r->host_masks &&
            (ranks_own(r->ranks) || histories_open(&r->histories, b, limits, r->vocab))) ||
           FAIL(err, "too little memory on %s for a step's inputs", b->name);
}

/* Loads the prefill kernels, so that the first request does not wait for them. It writes the first pages,
 * which are free. */
static bool warm_up(runner *r, error *err)
{
    int n_state = r->limits.n_state_pages;
    step s = {0};
    for (int32_t page = 0; page <= n_state; page++)
        vec_push(&s.pages, page);
    for (int part = 0; part < r->limits.sliding.n_parts; part++)
        vec_push(&s.sliding_pages, 1 + n_state + part);
    for (int i = 0; i < PAGE_TOKENS; i++)
        vec_push(&s.tokens, 0);
    vec_push(&s.chunks, (step_chunk){.seq = {.state = {.count = n_state},
                                             .pages = {.first = n_state, .count = 1},
                                             .sliding = {.count = r->limits.sliding.n_parts}},
                                     .n_tokens = MIN(PAGE_TOKENS - 1, MIN(r->limits.max_prompt_tokens,
                                                                          r->limits.max_context))});
    bool ok = ranks_own(r->ranks) ? runner_follow(r, &(bool){0}, err) : runner_run(r, &s, err);
    step_free(&s);
    r->totals = (runner_totals){0};
    return ok;
}

runner *runner_open(const runner_parts *parts, const step_limits *limits, bool graphs, error *err)
{
    backend *b = parts->backend;
    runner *r = xmalloc(sizeof *r);
    *r = (runner){.backend = b,
                  .model = parts->model,
                  .ranks = parts->ranks,
                  .exchange = parts->exchange,
                  .tower = parts->tower,
                  .limits = *limits,
                  .vocab = parts->config->vocab,
                  .width = parts->config->width,
                  .uses_graphs = graphs && b->graph_begin,
                  .graphs = {.backend = b, .exchange = parts->exchange, .enqueue = enqueue_part}};
    r->hidden_bytes = model_hidden_width(r->model) * sizeof(bf16);
    r->mask_bytes = sample_mask_words(r->vocab) * sizeof *r->masks;
    r->n_planes = limits->takes_images ? 1 + parts->config->vision.n_deepstack : 0;
    r->plane_items = (size_t)(1 + step_images_max_tokens(limits)) * r->width;
    if (allocate(r, err) && (!b->event_open || (r->computed = b->event_open(b, err))) &&
        (!b->is_gpu || warm_up(r, err)) && (!r->uses_graphs || record_plain_steps(r, err)))
        return r;
    runner_close(r);
    return NULL;
}

void runner_close(runner *r)
{
    if (!r)
        return;
    backend *b = r->backend;
    graphs_free(&r->graphs);
    if (r->computed)
        b->event_close(r->computed);
    b->release_host(b, r->inputs.host);
    b->release_host(b, r->results.host);
    b->release_host(b, r->host_hidden);
    b->release(b, r->inputs.device);
    b->release(b, r->results.device);
    b->release_host(b, r->scored.host);
    b->release(b, r->scored.device);
    b->release_host(b, r->host_masks);
    b->release(b, r->masks);
    b->release(b, r->features);
    vec_free(&r->slices);
    vec_free(&r->replies);
    b->release(b, r->edits);
    histories_close(&r->histories);
    b->release(b, r->drafts.rows);
    free(r);
}

/* Lists them among the inputs, and says whether they pay. Without drafts a GPU would change to a kernel that
 * is slower to start, and its cache already serves a few replies well. */
static int64_t find_shared_prefixes(runner *r, const step_shape *shape, const step *s)
{
    enum { LEAST_SPARED_KEYS = 512, LEAST_WITHOUT_DRAFTS = 65536 };
    r->replies.count = 0;
    for (size_t i = 0; i < s->groups.count; i++) {
        const step_group *group = &s->groups.items[i];
        vec_push(&r->replies, (reply_pages){.pages = s->pages.items + group->seq.pages.first,
                                            .n_pages = group->first_position / PAGE_TOKENS,
                                            .group = (int)i});
    }
    step_inputs in = step_inputs_at(r->inputs.host, shape);
    int64_t n_spared = prefixes_find(r->replies.items, (int)r->replies.count, in.members, in.runs,
                                     step_shape_all_groups(shape));
    if (n_spared <
        (r->backend->is_gpu && shape->max_group_rows == 1 ? LEAST_WITHOUT_DRAFTS : LEAST_SPARED_KEYS))
        return 0;
    r->totals.n_shared_keys += n_spared;
    return n_spared;
}

static step_shape shape_of(runner *r, step *s)
{
    step_shape shape = step_shape_of(s);
    shape.has_shifts = r->limits.takes_images;
    shape.sliding = r->limits.sliding;
    shape.n_features = step_images_find(s, r->limits.reads_next_token, &r->slices);
    CHECK(shape.n_drawing_rows <= r->limits.max_drawing_rows && shape.max_group_rows <= MAX_GROUP_ROWS);
    CHECK(!shape.n_drafting[r->limits.max_drafts]);
    CHECK(shape.n_chunks <= r->limits.max_chunks && shape.n_prompt_rows <= r->limits.max_prompt_tokens);
    CHECK(step_shape_decode_rows(&shape) <= step_max_decode_rows(&r->limits));
    CHECK(s->groups.count + s->replays.count <= (size_t)r->limits.max_groups &&
          s->tallies.count <= s->groups.count);
    CHECK(s->edits.count <= (size_t)MAX_RULE_EDITS * s->rules.count);
    CHECK(!shape.starting || step_shape_only_draws(&shape));
    if (fits_graphs(r, &shape))
        pad_for_graphs(&r->limits, &shape);
    if (!shape.starting)
        s->n_shared_keys = find_shared_prefixes(r, &shape, s);
    shape.shares_prefixes = !shape.starting && s->n_shared_keys;
    return shape;
}

/* Every rank, once the leader has the inputs in its host memory. The rules may be left for later. */
static void upload_inputs(const runner *r, const step_order *order, bool with_rules)
{
    backend *b = r->backend;
    size_t rule_bytes = step_inputs_at(NULL, &order->shape).rule_bytes, start = with_rules ? 0 : rule_bytes;
    char *host = r->inputs.host;
    ranks_tell(r->ranks, RANK_STEPS, host + rule_bytes, order->input_bytes - rule_bytes);
    b->upload(b, (char *)r->inputs.device + start, host + start, order->input_bytes - start);
    if (!order->shape.starting)
        return;
    size_t hidden_bytes = order->shape.n_groups * r->hidden_bytes;
    ranks_tell(r->ranks, RANK_STEPS, r->host_hidden, hidden_bytes);
    b->upload(b, model_hidden(r->model), r->host_hidden, hidden_bytes);
}

static bool begin_step(runner *r, const step_shape *shape, const step *s, error *err)
{
    backend *b = r->backend;
    step_inputs in = step_inputs_at(r->inputs.host, shape);
    step_order order = {ORDER_STEP, *shape, step_inputs_fill(&in, shape, s)};
    if (shape->n_features)
        step_images_fill(&in, shape, s, r->limits.reads_next_token);
    if (s->starting)
        memcpy(r->host_hidden, s->hidden.items, s->groups.count * r->hidden_bytes);
    ranks_tell(r->ranks, RANK_STEPS, &order, sizeof order);
    upload_inputs(r, &order, !s->restricts_draws);
    if (s->edits.count)
        b->upload(b, r->edits, s->edits.items, s->edits.count * sizeof *r->edits);
    histories_update(&r->histories, s);
    return !shape->n_features ||
           tower_features(r->tower, r->slices.items, (int)r->slices.count, r->features, r->plane_items, err);
}

/* The rules, which upload_inputs left out, and the masks that are new among theirs. */
static void upload_restrictions(const runner *r, const step_shape *shape, const step *s)
{
    backend *b = r->backend;
    step_inputs in = step_inputs_at(r->inputs.host, shape);
    step_inputs_fill_rules(&in, s);
    b->upload(b, r->inputs.device, r->inputs.host, in.rule_bytes);
    for (size_t i = 0, used = 0; i < s->new_masks.count; i++) {
        mask_slots slots = s->new_masks.items[i];
        size_t offset = slots.first * r->mask_bytes, bytes = slots.count * r->mask_bytes;
        CHECK(used + bytes <= s->rules.count * r->mask_bytes);
        memcpy(r->host_masks + used, (const char *)s->masks + offset, bytes);
        b->upload(b, (char *)r->masks + offset, r->host_masks + used, bytes);
        used += bytes;
    }
}

static void launch_layers(runner *r, const step_shape *shape)
{
    r->totals.n_steps++;
    int n_rows = step_shape_decode_rows(shape) + shape->n_prompt_rows;
    bool group_allows = shape->starting || exchange_meet(r->exchange, PASS_MAIN, n_rows);
    if (fits_graphs(r, shape) && group_allows)
        r->totals.n_graph_steps += graphs_launch(&r->graphs, r, key_of(STEP_LAYERS, shape));
    else
        enqueue_layers(r, shape);
}

static void launch_draws(runner *r, const step_shape *shape)
{
    bool by_graphs = fits_graphs(r, shape);
    if (by_graphs)
        graphs_launch(&r->graphs, r, key_of(STEP_DRAWS, shape));
    else
        enqueue_draws(r, shape);
    for (int first = 0; first < MAX_DRAFTS && shape->n_drafting[first];
         first += model_drafter(r->model)->drafts_in_pass) {
        int n_orders = shape->n_drafting[first], n_padded = MIN(step_padded_rows(n_orders), shape->n_groups);
        bool group_allows = exchange_meet(r->exchange, PASS_DRAFT, n_padded * MAX(1, r->limits.block_rows));
        if (by_graphs && group_allows)
            graphs_launch(&r->graphs, r,
                          (graph_key){.kind = STEP_DRAFTS, .n_rows = n_padded, .first_draft = first});
        else
            enqueue_drafts(r, first, n_orders);
    }
}

static void download(const runner *r, const step_shape *shape, const step *s)
{
    backend *b = r->backend;
    step_results results = step_results_at(r->results.host, shape, &r->limits);
    if (results.bytes)
        b->download(b, r->results.host, r->results.device, results.bytes);
    const char *hidden = (const char *)model_hidden(r->model);
    for (size_t i = 0, end_row = step_shape_decode_rows(shape); i < s->chunks.count; i++) {
        end_row += s->chunks.items[i].n_tokens;
        if (s->chunks.items[i].ends_prompt)
            b->download(b, r->host_hidden + i * r->hidden_bytes, hidden + (end_row - 1) * r->hidden_bytes,
                        r->hidden_bytes);
    }
}

bool runner_submit_layers(runner *r, step *s, error *err)
{
    lulls_end(&r->backend->launch_lulls);
    r->submitted = shape_of(r, s);
    if (!begin_step(r, &r->submitted, s, err))
        return false;
    launch_layers(r, &r->submitted);
    return true;
}

bool runner_submit_draws(runner *r, step *s, error *err)
{
    const step_shape *shape = &r->submitted;
    if (s->restricts_draws)
        upload_restrictions(r, shape, s);
    launch_draws(r, shape);
    enqueue_scorings(r, shape, s);
    download(r, shape, s);
    if (r->computed)
        r->backend->event_record(r->computed, r->backend->queue);
    lulls_begin(&r->backend->launch_lulls);
    s->recorded_graphs = r->graphs.missed.count > 0;
    return graphs_record_missed(&r->graphs, r, err);
}

bool runner_is_busy(const runner *r)
{
    return r->computed && !r->backend->event_has_passed(r->computed);
}

bool runner_collect(runner *r, step *s, error *err)
{
    const step_shape *shape = &r->submitted;
    step_results results = step_results_at(r->results.host, shape, &r->limits);
    if (!r->backend->finish(r->backend, err))
        return false;
    ranks_report(r->ranks, RANK_STEPS); /* Until then, another rank may be writing pages. */
    step_results_read(&results, shape, s);
    for (size_t i = 0; i < s->chunks.count; i++)
        if (s->chunks.items[i].ends_prompt)
            s->chunks.items[i].hidden = (const bf16 *)(r->host_hidden + i * r->hidden_bytes);
    return true;
}

bool runner_run(runner *r, step *s, error *err)
{
    return runner_submit_layers(r, s, err) && runner_submit_draws(r, s, err) && runner_collect(r, s, err);
}

/* The leader decides for all its ranks. If each answered its own peers, they could wait in a circle. */
bool runner_serve(runner *r, bool wishes_to_leave)
{
    ranks_tell(r->ranks, RANK_STEPS, &(step_order){.kind = ORDER_SERVE}, sizeof(step_order));
    bool all_leave = exchange_serve(r->exchange, wishes_to_leave);
    ranks_report(r->ranks, RANK_STEPS);
    return all_leave;
}

bool runner_follow(runner *r, bool *dismissed, error *err)
{
    step_order order;
    ranks_tell(r->ranks, RANK_STEPS, &order, sizeof order);
    *dismissed = order.kind == ORDER_STOP;
    if (order.kind == ORDER_SERVE) {
        exchange_serve(r->exchange, false);
        ranks_report(r->ranks, RANK_STEPS);
    }
    if (order.kind != ORDER_STEP)
        return true;
    lulls_end(&r->backend->launch_lulls);
    upload_inputs(r, &order, false);
    launch_layers(r, &order.shape);
    launch_draws(r, &order.shape);
    enqueue_scored_heads(r, &order.shape);
    lulls_begin(&r->backend->launch_lulls);
    if (!graphs_record_missed(&r->graphs, r, err) || !r->backend->finish(r->backend, err))
        return false;
    ranks_report(r->ranks, RANK_STEPS);
    return true;
}

void runner_dismiss(runner *r)
{
    ranks_tell(r->ranks, RANK_STEPS, &(step_order){.kind = ORDER_STOP}, sizeof(step_order));
}

runner_totals runner_get_totals(const runner *r)
{
    return r->totals;
}
