/* Sections: config.json and generation_config.json. Sizes that load must be ones that a model can have. */
#include "model/families/table.h"

#include <math.h>

#include "base/alloc.h"
#include "tests/fuzz/fuzz.h"

static void check_rope(const rope_config *rope)
{
    float *frequencies = xcalloc(rope->n_pairs, sizeof *frequencies);
    rope_frequencies(rope, frequencies);
    for (int i = 0; i < rope->n_pairs; i++)
        CHECK(isfinite(frequencies[i]));
    CHECK(isfinite(rope->angle_scale));
    free(frequencies);
}

static void run(text_span input)
{
    fuzz_write("config.json", fuzz_take_section(&input));
    fuzz_write("generation_config.json", input);
    model_config c;
    error err = {0};
    if (!model_config_load(fuzz_folder(), NULL, &c, &err)) {
        CHECK(*err.message);
        return;
    }
    CHECK(c.vocab > 0 && c.n_layers > 0 && c.max_context > 0 && c.width > 0 && c.width % 8 == 0);
    CHECK(c.n_heads % c.n_kv_heads == 0 && 2 * c.rope.n_pairs <= c.qk_dim && isfinite(c.attention_scale));
    if (c.layers[c.n_layers - 1].feed_forward != FEED_FORWARD_DENSE)
        CHECK(c.moe.n_chosen <= c.moe.n_experts / c.moe.n_groups * c.moe.n_kept_groups);
    for (int i = 0; i < c.n_eos_tokens; i++)
        CHECK(c.eos_tokens[i] >= 0 && c.eos_tokens[i] < c.vocab);
    check_rope(&c.rope);
    model_config_describe(&c, err.message, sizeof err.message);
}

static void setup(void)
{
    json_t *fixture = fuzz_read_json("tests/data/configs.json"), *item;
    size_t i;
    json_array_foreach(json_object_get(fixture, "cases"), i, item) fuzz_seed_json(
        json_object_get(item, "config"),
        i ? ""
          : CUT "{\"eos_token_id\":[1,2],\"do_sample\":true,\"temperature\":0.5,\"top_k\":3,\"top_p\":0.9}");
    json_decref(fixture);
}

FUZZ_PART('c', setup, run, mutate_json)
