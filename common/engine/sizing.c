#include "engine/sizing.h"

#include "base/macros.h"
#include "engine/histories.h"
#include "engine/step_images.h"
#include "transfer/staging.h"

enum { MAX_CHUNKS = 256, MAX_IMAGE_ASPECT = 200 };

enum {
    MAX_AUTO_CHUNK_TOKENS = 16384,
    ROWS_PER_EXPERT = 1024,    /* that hide the reading of its weights, however unevenly rows are routed */
    ITEMS_PER_STEP = 1 << 24,  /* rows times their width, that hide the gaps between kernels and steps */
    KV_PER_WORKSPACE = 4,      /* a larger chunk must leave this many times the memory that it adds, */
    AMPLE_KV_TOKENS = 1 << 21, /* or a pool of this many tokens */
    KV_PER_COPIES = 20,
};

typedef struct {
    int chunk_tokens, max_batch, drawing_rows, replay_rows;
    size_t overhead_bytes; /* without staging, histories and the experts' rows */
} device_defaults;

static const device_defaults CPU_DEFAULTS = {256, 128, 512, 128, (size_t)128 << 20};
static const device_defaults GPU_DEFAULTS = {4096, 256, 1024, 768, (size_t)1536 << 20};

/* With an indexer, long prefixes are not expanded. */
static int count_prefix_rows(const model_config *c)
{
    return c->indexer.n_heads
               ? 0
               : c->kv_rank * (c->qk_dim - 2 * c->rope.n_pairs + c->v_dim) / (c->qk_dim + c->v_dim);
}

static step_limits choose_limits(const sizing_case *c, const options *flags, const device_defaults *defaults,
                                 const drafter_spec *drafter)
{
    step_limits limits = {
        .max_context = flags->max_context ? flags->max_context : c->config->max_context,
        .max_prompt_tokens = flags->chunk_tokens,
        .reads_next_token = drafter->type && drafter->type->reads_next_token,
        .prefix_rows = count_prefix_rows(c->config),
        .block_rows = drafter->block_rows,
        .takes_images = c->config->vision.n_layers > 0,
        .whole_pages = model_needs_whole_pages(c->config),
    };
    if (limits.whole_pages)
        limits.max_prompt_tokens = ROUND_UP(limits.max_prompt_tokens, PAGE_TOKENS);
    limits.max_chunks = MIN(MAX_CHUNKS, limits.max_prompt_tokens);
    if (!c->samples)
        return limits;
    limits.max_groups = flags->max_batch ? flags->max_batch : defaults->max_batch;
    /* A group's owners replay side by side, and each pays for this room out of its own pool. */
    limits.max_replay_rows = MIN(defaults->replay_rows / MIN(MAX(flags->dp, 1), 2), limits.max_prompt_tokens);
    limits.max_drafts = drafter->max_drafts;
    if (flags->draft_tokens != DRAFT_TOKENS_AUTO)
        limits.min_drafts = limits.max_drafts = MIN(flags->draft_tokens, drafter->max_drafts);
    int n_wanted = MAX(defaults->drawing_rows, limits.max_groups * MAX(2, 1 + limits.min_drafts));
    limits.max_drawing_rows =
        flags->draft_tokens ? MIN(n_wanted, limits.max_groups * MAX_GROUP_ROWS) : limits.max_groups;
    return limits;
}

/* A GPU's backend keeps the hidden row of every pick that its experts are given at once, and its output row
 * or, in a group, its codes. */
static size_t expert_scratch_bytes(const model_spec *spec)
{
    const model_config *config = spec->config;
    if (spec->n_owners > 1)
        return (size_t)spec->guests.n_picks * config->moe.width * (sizeof(bf16) + sizeof(e4m3)) +
               (size_t)spec->guests.n_rows * config->width * sizeof(e4m3);
    return (size_t)spec->max_rows * config->moe.n_chosen * (config->width + config->moe.width) * sizeof(bf16);
}

/* A communicator in which all pairs talk takes about 3 GB on each of a host's eight GPUs. Peers on other
 * hosts share their buffers. */
static size_t communicator_bytes(const collectives_shape *shape)
{
    enum { PEER_BYTES = 430000000, MAX_LOCAL_PEERS = 7 };
    return shape->is_mapped ? 0 : (size_t)PEER_BYTES * MIN(shape->n_peers - 1, MAX_LOCAL_PEERS);
}

static void plan_collectives(const sizing_case *c, const options *flags, sizing *out)
{
    int tp = MAX(1, flags->tp), dp = MAX(1, flags->dp), n_local = tp * dp / MAX(1, flags->tp_hosts);
    expert_homes homes = model_expert_homes(&out->spec);
    out->ranks = (collectives_shape){.n_peers = tp,
                                     .max_rows = out->spec.max_rows,
                                     .width = c->config->width,
                                     .is_mapped = flags->peer_memory && n_local % tp == 0};
    out->owners = (collectives_shape){.n_peers = dp,
                                      .max_rows = out->spec.max_rows,
                                      .width = c->config->width,
                                      .n_chosen = c->config->moe.n_chosen,
                                      .n_matrices = homes_matrices(&homes),
                                      .is_mapped = flags->peer_memory && n_local == tp * dp};
    if (dp > 1)
        out->spec.guests = collectives_guests(&out->owners);
    out->collective_bytes = collectives_device_bytes(&out->ranks) + collectives_device_bytes(&out->owners);
    if (c->on_gpu)
        out->nccl_bytes = communicator_bytes(&out->ranks) + communicator_bytes(&out->owners);
}

static drafter_spec choose_drafter(const sizing_case *c, const options *flags)
{
    drafter_spec found = drafter_find(c->config, c->files, c->draft_model);
    drafter_choice kind = found.block_rows ? DRAFT_BY_BLOCK : DRAFT_BY_MTP;
    bool is_wanted = flags->draft_tokens && (flags->drafter == DRAFT_BY_ANY || flags->drafter == kind);
    return is_wanted ? found : (drafter_spec){0};
}

/* `flags` give the chunk. */
static bool plan_with_chunk(const sizing_case *c, const options *flags, sizing *out, error *err)
{
    const device_defaults *defaults = c->on_gpu ? &GPU_DEFAULTS : &CPU_DEFAULTS;
    drafter_spec drafter = choose_drafter(c, flags);
    if (flags->drafter == DRAFT_BY_BLOCK && flags->draft_tokens && !drafter.type)
        return FAIL(err, "--drafter block needs --draft-model, since this checkpoint has no such drafter");
    *out = (sizing){.limits = choose_limits(c, flags, defaults, &drafter),
                    .spec = {.config = c->config,
                             .files = c->files,
                             .drafter = drafter,
                             .fp8_kv = c->fp8_kv,
                             .rank = flags->tp_rank,
                             .n_ranks = flags->tp,
                             .owner = flags->owner,
                             .n_owners = flags->dp,
                             .n_spare_experts = flags->dp > 1 ? MAX(0, flags->expert_copies) : 0}};
    runner_size_model(&out->limits, &out->spec);
    plan_collectives(c, flags, out);
    out->overhead_bytes = defaults->overhead_bytes + (size_t)STAGING_BUFFERS * STAGING_DEFAULT_BYTES +
                          histories_bytes(&out->limits, c->config->vocab) +
                          (c->on_gpu ? expert_scratch_bytes(&out->spec) : 0);
    if (!model_measure(&out->spec, &out->model, err))
        return false;
    out->limits.sliding = out->model.cache.sliding;
    out->limits.n_state_pages = cache_plan_state_pages(&out->model.cache);
    if (!out->limits.takes_images || flags->tp_rank)
        return true;
    out->tower =
        (tower_spec){c->config, c->files, flags->vision_attention, step_images_max_tokens(&out->limits),
                     sizing_image_rules(c->config, out->limits.max_context).max_tokens};
    return tower_measure(&out->tower, &out->tower_bytes, err);
}

static bool gains_from_more_rows(const model_config *config, int n_rows, int n_owners)
{
    const moe_config *moe = &config->moe;
    return n_rows < MAX_AUTO_CHUNK_TOKENS &&
           ((int64_t)n_rows * config->width < ITEMS_PER_STEP ||
            n_owners * n_rows * moe->n_chosen < ROWS_PER_EXPERT * moe->n_experts);
}

typedef struct {
    int64_t bytes, tokens;
} pool_room;

/* What a chunk of this size leaves to the pool. Every rank does the leader's sum, so that all agree. */
static pool_room room_beside_chunk(const sizing_case *c, const options *flags, int chunk_tokens)
{
    sizing_case by_config = *c;
    options leaders = *flags;
    by_config.files = NULL;
    leaders.tp_rank = leaders.owner = 0;
    leaders.chunk_tokens = chunk_tokens;
    sizing plan;
    if (!plan_with_chunk(&by_config, &leaders, &plan, &(error){0}))
        return (pool_room){0};
    int64_t page_bytes = (int64_t)sizing_page_bytes(&plan);
    CHECK(page_bytes > 0);
    int64_t bytes = (int64_t)c->share_bytes -
                    (int64_t)(sizing_fixed_bytes(&plan) + plan.nccl_bytes + plan.overhead_bytes);
    return (pool_room){.bytes = bytes,
                       .tokens = bytes / page_bytes / (1 + plan.limits.sliding.n_parts) * PAGE_TOKENS};
}

/* Experts and narrow models want large chunks, as far as memory allows. */
static int choose_chunk_tokens(const sizing_case *c, const options *flags)
{
    if (!c->on_gpu)
        return CPU_DEFAULTS.chunk_tokens;
    int chunk_tokens = GPU_DEFAULTS.chunk_tokens;
    int64_t most_bytes = room_beside_chunk(c, flags, chunk_tokens).bytes;
    for (; gains_from_more_rows(c->config, chunk_tokens, MAX(1, flags->dp)); chunk_tokens *= 2) {
        pool_room left = room_beside_chunk(c, flags, 2 * chunk_tokens);
        if (left.tokens <= MAX(flags->kv_tokens, flags->max_context) ||
            (left.tokens < AMPLE_KV_TOKENS && left.bytes < KV_PER_WORKSPACE * (most_bytes - left.bytes)))
            break;
    }
    return chunk_tokens;
}

/* One spare expert in each layer, unless it would take much from the pool. */
static int choose_expert_copies(const sizing_case *c, const options *flags)
{
    options with = *flags;
    with.expert_copies = 1;
    int64_t before = room_beside_chunk(c, flags, flags->chunk_tokens).bytes;
    return before >= KV_PER_COPIES * (before - room_beside_chunk(c, &with, flags->chunk_tokens).bytes);
}

bool sizing_plan(const sizing_case *c, const options *flags, sizing *out, error *err)
{
    if (flags->max_context > c->config->max_context)
        return FAIL(err, "--max-context %d is beyond the model's limit of %d", flags->max_context,
                    c->config->max_context);
    if (flags->dp > 1 && !c->config->moe.n_experts)
        return FAIL(err,
                    "--dp shares out a model's experts, and this one has none; start more workers instead");
    options chosen = *flags;
    if (!chosen.chunk_tokens)
        chosen.chunk_tokens = choose_chunk_tokens(c, flags);
    if (chosen.dp > 1 && chosen.expert_copies < 0)
        chosen.expert_copies = choose_expert_copies(c, &chosen);
    return plan_with_chunk(c, &chosen, out, err);
}

bool sizing_wants_fp8(const model_config *config, const options *flags, bool has_fp8)
{
    return flags->kv_dtype == KV_DTYPE_FP8 ||
           (flags->kv_dtype == KV_DTYPE_AUTO && config->trained_with_fp8_kv && has_fp8);
}

/* Resizing rounds a small or a very narrow image up, perhaps past the most pixels. */
image_rules sizing_image_rules(const model_config *config, int max_context)
{
    const vision_config *v = &config->vision;
    if (!v->n_layers)
        return (image_rules){0};
    int cell = v->patch * v->merge * v->patch * v->merge;
    int max_tokens = MAX(v->max_pixels / cell, 2 * (v->min_pixels / cell) + MAX_IMAGE_ASPECT);
    return (image_rules){v->image_token, MIN(max_tokens, max_context), (size_t)3 * cell};
}

size_t sizing_page_bytes(const sizing *s)
{
    return cache_plan_page_bytes(&s->model.cache);
}

int sizing_pool_pages(const sizing *s, size_t share_bytes, size_t free_bytes)
{
    size_t room = MIN(free_bytes, share_bytes - MIN(share_bytes, sizing_fixed_bytes(s) + s->nccl_bytes));
    return (int)MIN((size_t)MAX_POOL_PAGES, (room - MIN(room, s->overhead_bytes)) / sizing_page_bytes(s));
}
