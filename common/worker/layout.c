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

static char *describe_weights(const digest *fingerprint)
{
    char hex[SHA256_HEX_SIZE];
    digest_to_hex(fingerprint, hex);
    return memcmp(fingerprint, &(digest){0}, sizeof *fingerprint) ? xformat("%.16s", hex) : xstrdup("random");
}

static char *describe_rope(const rope_config *r)
{
    return xformat(
        "type %d, %d %s pairs, theta %.9g, factor %.9g of %d, ramp %.9g %.9g %.9g %.9g %d, scale %.9g",
        r->type, r->n_pairs, r->adjacent_pairs ? "adjacent" : "split", r->theta, r->factor,
        r->original_context, r->low_freq_factor, r->high_freq_factor, r->beta_fast, r->beta_slow, r->truncate,
        r->angle_scale);
}

static char *describe_routing(const moe_config *m)
{
    static const char *const SCORES[] = {"softmax", "sigmoid", "root softplus"};
    if (!m->n_experts)
        return xstrdup("none");
    return xformat("%d of %d in %d of %d groups, %s%s, scale %.9g", m->n_chosen, m->n_experts,
                   m->n_kept_groups, m->n_groups, SCORES[m->scores], m->normalize ? ", normalised" : "",
                   m->scale);
}

static char *describe_images(const model_config *c)
{
    const float *mean = c->vision.mean, *deviation = c->vision.deviation;
    return xformat("%d and %d pairs for rows and columns, mean %.9g %.9g %.9g, deviation %.9g %.9g %.9g",
                   c->rope.n_row_pairs, c->rope.n_column_pairs, mean[0], mean[1], mean[2], deviation[0],
                   deviation[1], deviation[2]);
}

void kv_layout_describe(kv_layout *layout, const engine *e, const char *transport)
{
    const model_config *c = &e->config;
    *layout = (kv_layout){0};
    model_config_describe(c, layout->model, sizeof layout->model);
    add(layout, "model", xstrdup(layout->model));
    add(layout, "weights", describe_weights(&e->weights));
    add(layout, "attention",
        xformat("%d/%d heads of %d/%d, rank %d, scale %.9g, top %d", c->n_heads, c->n_kv_heads, c->qk_dim,
                c->v_dim, c->kv_rank, c->attention_scale, c->indexer.n_chosen));
    add(layout, "position encoding", describe_rope(&c->rope));
    add(layout, "norm epsilon", xformat("%.9g", c->norm_eps));
    add(layout, "expert routing", describe_routing(&c->moe));
    add(layout, "MTP layer", xstrdup(e->limits.drafting ? "on" : "off"));
    add(layout, "KV type", xstrdup(e->fp8_kv ? "fp8" : "bf16"));
    add(layout, "page",
        xformat("%d tokens, %d layers of %zu bytes", PAGE_TOKENS, e->store.n_layers,
                e->whole_store.layer_page_bytes));
    if (e->limits.n_state_pages)
        add(layout, "state", xformat("%d pages, window %d", e->limits.n_state_pages, c->window.size));
    if (c->window.size)
        add(layout, "compressed position encoding", describe_rope(&c->window.compressed_rope));
    if (c->vision.n_layers)
        add(layout, "images", describe_images(c));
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
        ok = ranks_agree(e->ranks, own.storage[i].name, own.storage[i].value, err);
    kv_layout_free(&own);
    return ok;
}

void kv_layout_free(kv_layout *layout)
{
    for (size_t i = 0; i < layout->n_properties; i++)
        free(layout->storage[i].value);
}
