#include "worker/sequence_setup.h"

#include "engine/sizing.h"

/* On a GPU, even one operation sums a generated token's keys in another order.
 * tests/unit/worker/test_reply_pages.c compares the bytes. */
static int first_cached_reply_position(const engine *e)
{
    return e->backend->is_gpu ? 0 : model_roles_agree_from(&e->config);
}

sequence_rules engine_rules(const engine *e, const options *flags)
{
    return (sequence_rules){.width = model_hidden_width(e->model),
                            .vocab = e->config.vocab,
                            .max_context = e->limits.max_context,
                            .prefix_cache = flags->prefix_cache,
                            .keys_next_token = e->limits.reads_next_token,
                            .n_state_pages = e->limits.n_state_pages,
                            .sliding = e->limits.sliding,
                            .images = sizing_image_rules(&e->config, e->limits.max_context),
                            .replies_cached_from = first_cached_reply_position(e)};
}
