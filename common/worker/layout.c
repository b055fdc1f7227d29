#include "worker/layout.h"

/* Takes `value`. */
static void add(kv_layout *layout, const char *name, char *value)
{
    CHECK(layout->n_properties < MAX_LAYOUT_PROPERTIES);
    Wire__Property *property = &layout->storage[layout->n_properties];
    wire__property__init(property);
    property->name = (char *)name;
    property->value = value;
    layout->properties[layout->n_properties++] = property;
}

static void add_to_plan(kv_layout *layout, const char *name, char *value)
{
    buf_format(&layout->cache_plan, "%s; ", value);
    add(layout, name, value);
}

static char *describe_images(const model_config *c)
{
    const float *mean = c->vision.mean, *deviation = c->vision.deviation;
    return xformat("mean %.9g %.9g %.9g, deviation %.9g %.9g %.9g", mean[0], mean[1], mean[2], deviation[0],
                   deviation[1], deviation[2]);
}

static void describe_pages(kv_layout *layout, const engine *e)
{
    add_to_plan(layout, "page",
                xformat("%d tokens, %d layers of %zu bytes", PAGE_TOKENS, e->store.n_layers,
                        row_split_whole_piece(&e->split, &e->store)));
    if (e->split.n_shards > 1 && !e->split.own.n_runs)
        add_to_plan(layout, "--tp", xformat("%d", e->split.n_shards));
    if (e->state.n_heads)
        add_to_plan(layout, "state",
                    xformat("%d heads of %zu bytes", e->state.n_heads * e->state.n_shards,
                            state_split_head_bytes(&e->state)));
    else if (e->limits.n_state_pages)
        add_to_plan(layout, "state", xformat("%d pages", e->limits.n_state_pages));
    if (e->limits.sliding.n_parts)
        add_to_plan(layout, "sliding layers",
                    xformat("%d pages beside each of the last %d", e->limits.sliding.n_parts,
                            1 + e->limits.sliding.reach));
}

/* How they are packed follows from --tp, which the numeric class has. */
static void describe_layers(kv_layout *layout, const engine *e)
{
    const layer_set *full = &e->layers.full, *sliding = &e->layers.sliding;
    add_to_plan(layout, "page",
                xformat("%d tokens, %d layers of %zu bytes", PAGE_TOKENS, full->n_layers,
                        layer_set_whole_bytes(full) / full->n_layers));
    add_to_plan(layout, "sliding layers",
                xformat("%d of %zu bytes, in the last %d pages", sliding->n_layers,
                        layer_set_whole_bytes(sliding) / sliding->n_layers, 1 + e->limits.sliding.reach));
}

void kv_layout_describe(kv_layout *layout, const engine *e, const char *transport)
{
    const model_config *c = &e->config;
    *layout = (kv_layout){0};
    model_config_describe(c, layout->model, sizeof layout->model);
    add(layout, "model", xstrdup(layout->model));
    add(layout, "weights", xstrdup(e->weights.text)); /* which covers all of config.json */
    add_to_plan(layout, "drafter",
                e->draft_weights.text[0] ? xformat("%s %s", e->drafter, e->draft_weights.text)
                                         : xstrdup(e->drafter ? e->drafter : "none"));
    add_to_plan(layout, "KV type", xstrdup(e->fp8_kv ? "fp8" : "bf16"));
    (e->layers.n_parts ? describe_layers : describe_pages)(layout, e);
    if (c->vision.n_layers)
        add_to_plan(layout, "images", describe_images(c));
    add(layout, "transport", xstrdup(transport));

    sha256 *hash = sha256_create();
    for (size_t i = 0; i < layout->n_properties; i++)
        sha256_add(hash, layout->storage[i].value, strlen(layout->storage[i].value) + 1);
    layout->summary = sha256_finish(hash);
    sha256_free(hash);
}

bool kv_layout_check_ranks(const engine *e, error *err)
{
    kv_layout own;
    kv_layout_describe(&own, e, "");
    bool ok = true;
    for (size_t i = 0; i < own.n_properties && ok; i++)
        ok = ranks_agree(e->all, own.storage[i].name, own.storage[i].value, err);
    kv_layout_free(&own);
    return ok;
}

void kv_layout_free(kv_layout *layout)
{
    for (size_t i = 0; i < layout->n_properties; i++)
        free(layout->storage[i].value);
    buf_free(&layout->cache_plan);
}
