/* A small vocabulary with awkward tokens, and ways to run grammars over it. */
#pragma once

#include "base/random.h"
#include "grammar/grammar.h"
#include "grammar/matcher.h"
#include "tests/unit/unit.h"

/* tiny-v3's ids */
enum { BEGIN_TOKEN = 0, END_TOKEN = 1, THINK_TOKEN = 759, SEPARATOR_TOKEN = 765 };
enum { N_SLOTS = 64 };

typedef struct {
    tokenizer *tokenizer;
    token_index *tokens;
    mask_cache *masks;
    matcher_pool *pool;
    int vocab;
    int32_t byte_tokens[256];
    uint64_t random;
} rig;

int rig_setup(void **state);
int rig_teardown(void **state);

matcher *open_bytes(rig *r, const buf *grammar, error *err);

/* These fail the test on an error. */
matcher *open_built(rig *r, grammar_builder *b, grammar_node root);
matcher *open_schema(rig *r, const json_t *schema);
matcher *open_schema_text(rig *r, const char *schema);

/* Valid until the next call. */
const uint32_t *next_mask(rig *r, matcher *m);

static inline bool mask_has(const uint32_t *mask, int32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

/* The rest leave the matcher where it was. */

/* Whether the text, byte by byte, and then the end token are accepted. */
bool accepts_bytes(rig *r, matcher *m, const char *text, size_t length);
bool accepts(rig *r, matcher *m, const char *text);

/* Whether the masks allow a random tokenisation of the text, and then the end token. */
bool masks_allow(rig *r, matcher *m, const char *text);

/* Draws from the masks, and says whether it came to an end. With `check`, each mask is compared with trying
 * every token. */
bool random_walk(rig *r, matcher *m, int max_tokens, bool check, buf *text);
