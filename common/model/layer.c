#include "model/layer.h"

#include "base/alloc.h"
#include "base/macros.h"
#include "model/drafters/mtp.h"

static void add_head_limits(const model_config *c, backend_limits *limits)
{
    limits->qk_dim = c->qk_dim;
    limits->v_dim = c->v_dim;
}

static void add_latent_limits(const model_config *c, backend_limits *limits)
{
    add_head_limits(c, limits);
    limits->latent_rank = c->kv_rank;
    limits->rope_dim = 2 * c->rope.n_pairs;
}

static void add_window_limits(const model_config *c, backend_limits *limits)
{
    limits->window_dim = c->qk_dim;
    limits->max_window_keys =
        c->window.size + c->block.size + MAX(c->indexer.n_chosen, limits->max_context / DENSE_RATIO);
}

/* A prompt takes sparse attention once there are more tokens than the indexer chooses. */
static int latent_roles_agree_from(const model_config *c)
{
    return c->indexer.n_chosen;
}

static int window_roles_agree_from(const model_config *c)
{
    (void)c;
    return 1;
}

typedef struct {
    const attention *(*load)(const workspace *ws);
    layer_cache (*declare_cache)(const workspace *ws);                 /* or NULL */
    void (*add_limits)(const model_config *c, backend_limits *limits); /* or NULL */
    bool whole_pages;                                                  /* its prompts may be cut only there */

    /* NULL, or whether so many ranks can share it out. If not, each has all of every layer's attention. */
    bool (*can_be_shared)(const model_config *c, int n_ranks);

    int (*roles_agree_from)(const model_config *c); /* as in model.h, or NULL */
} attention_block;

static const attention_block ATTENTION_BLOCKS[] = {
    [ATTENTION_GROUPED] = {.load = gqa_load, .declare_cache = gqa_cache, .add_limits = add_head_limits},
    [ATTENTION_LATENT] = {.load = mla_load,
                          .declare_cache = mla_cache,
                          .add_limits = add_latent_limits,
                          .roles_agree_from = latent_roles_agree_from},
    [ATTENTION_WINDOW] = {.load = window_load,
                          .declare_cache = window_cache,
                          .add_limits = add_window_limits,
                          .roles_agree_from = window_roles_agree_from},
    [ATTENTION_RECURRENT] = {.load = recurrence_load,
                             .whole_pages = true,
                             .can_be_shared = recurrence_can_be_shared},
};

static const attention_block *attention_block_of(const model_config *config, int index)
{
    return &ATTENTION_BLOCKS[config->layers[index].attention];
}

int layers_attention_ranks(const model_config *config, int n_ranks)
{
    for (int i = 0; i < config->n_layers; i++)
        if (attention_block_of(config, i)->can_be_shared &&
            !attention_block_of(config, i)->can_be_shared(config, n_ranks))
            return 1;
    return n_ranks;
}

bool model_needs_whole_pages(const model_config *config)
{
    for (int i = 0; i < config->n_layers; i++)
        if (attention_block_of(config, i)->whole_pages)
            return true;
    return false;
}

int model_roles_agree_from(const model_config *config)
{
    int latest = 0;
    for (int i = 0; i < config->n_layers; i++) {
        const attention_block *block = attention_block_of(config, i);
        int position = block->roles_agree_from ? block->roles_agree_from(config) : 0;
        if (!position)
            return 0;
        latest = MAX(latest, position);
    }
    return latest;
}

void layers_add_limits(const model_config *config, int n_ranks, backend_limits *limits)
{
    if (config->sliding.window) {
        limits->sliding.window = config->sliding.window;
        limits->sliding.n_kv_heads = CEIL_DIV(config->sliding.n_kv_heads, n_ranks);
        limits->sliding.head_dim = config->sliding.head_dim;
    }
    for (int i = 0; i < config->n_layers; i++)
        if (attention_block_of(config, i)->add_limits)
            attention_block_of(config, i)->add_limits(config, limits);
}

static workspace attention_workspace(const workspace *ws, int index)
{
    workspace own = workspace_for_attention(ws);
    own.blocks = &ws->config->layers[index];
    return own;
}

static layer_cache declare_cache(const workspace *ws, int index)
{
    const attention_block *block = attention_block_of(ws->config, index);
    workspace own = attention_workspace(ws, index);
    return block->declare_cache ? block->declare_cache(&own) : (layer_cache){0};
}

static void plan_cache(const workspace *ws, int n_layers, cache_place *places)
{
    layer_cache *declared = xcalloc(n_layers, sizeof *declared);
    for (int i = 0; i < n_layers; i++)
        declared[i] = declare_cache(ws, i);
    *ws->plan = cache_plan_make(declared, n_layers, ws->n_attention_ranks, places);
    free(declared);
}

static layer load_layer(const workspace *ws, int index)
{
    const model_config *c = ws->config;
    const tensor_names *names = ws->names;
    if (index < c->n_layers)
        weights_enter(ws->weights, "%slayers.%d.", names->root, index);
    else
        weights_enter(ws->weights, "%s%s", mtp_root_of(c, index - c->n_layers).text, names->draft.layer);
    layer l = {.before_attention = joint_load(ws, names->attention_norm, names->attention_streams)};
    workspace own = attention_workspace(ws, index);
    l.attention = attention_block_of(c, index)->load(&own);
    l.before_feed_forward = joint_load(ws, names->feed_forward_norm, names->feed_forward_streams);
    feed_forward_kind kind = c->layers[index].feed_forward;
    workspace in_pass = *ws;
    in_pass.pass = index < c->n_layers ? PASS_MAIN : PASS_DRAFT;
    l.feed_forward = kind == FEED_FORWARD_DENSE ? mlp_load(ws, names->feed_forward, c->ffn_width)
                                                : moe_load(&in_pass, kind);
    if (c->sandwich_norms)
        l.ending = sandwich_load(ws, &l.before_feed_forward, l.feed_forward);
    return l;
}

const layer *layers_load(const workspace *ws, int n_layers, joint *last)
{
    layer *layers = weights_object(ws->weights, n_layers * sizeof *layers);
    cache_place places[MAX_LAYERS + 1];
    plan_cache(ws, n_layers, places);
    for (int i = 0; i < n_layers; i++) {
        layers[i] = load_layer(ws, i);
        layers[i].place = places[i];
        CHECK(declare_cache(ws, i).row_bytes == kv_row_bytes(&layers[i].attention->cache));
    }
    for (int i = 0; i < n_layers && ws->config->sandwich_norms; i++)
        sandwich_follow(i + 1 < n_layers ? &layers[i + 1].before_attention : last, &layers[i].ending);
    return layers;
}

static bool check_share(const char *what, int count, int n_ranks, error *err)
{
    return count % n_ranks == 0 ||
           FAIL(err, "--tp %d does not divide the model's %d %s", n_ranks, count, what);
}

static bool check_kv_heads(int count, int n_ranks, error *err)
{
    return n_ranks % count == 0 || check_share("KV heads", count, n_ranks, err);
}

bool model_check_ranks(const model_config *c, int n_ranks, error *err)
{
    if (c->moe.n_experts && c->moe.n_experts < n_ranks)
        return FAIL(err, "--tp %d is more than the model's %d experts", n_ranks, c->moe.n_experts);
    n_ranks = layers_attention_ranks(c, n_ranks);
    return check_share("attention heads", c->n_heads, n_ranks, err) &&
           check_share("groups of heads", c->window.n_groups, n_ranks, err) &&
           check_kv_heads(c->n_kv_heads, n_ranks, err) &&
           (!c->sliding.window || check_kv_heads(c->sliding.n_kv_heads, n_ranks, err));
}
