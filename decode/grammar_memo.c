#include "decode/grammar_memo.h"

#include "base/buf.h"

typedef struct kept_grammar {
    uint32_t link;
    buf digest, grammar;
} kept_grammar;

void grammar_memo_free(grammar_memo *memo)
{
    for (size_t i = 0; i < memo->count; i++) {
        buf_free(&memo->items[i].digest);
        buf_free(&memo->items[i].grammar);
    }
    vec_free(memo);
}

static kept_grammar *kept_for(grammar_memo *memo, uint32_t link)
{
    for (size_t i = 0; i < memo->count; i++)
        if (memo->items[i].link == link)
            return &memo->items[i];
    vec_push(memo, (kept_grammar){.link = link});
    return &memo->items[memo->count - 1];
}

static void replace(buf *kept, ProtobufCBinaryData given)
{
    buf_truncate(kept, 0);
    buf_append(kept, given.data, given.len);
}

bool grammar_memo_complete(grammar_memo *memo, uint32_t link, Wire__Constraint **constraint,
                           Wire__Constraint *storage)
{
    const Wire__Constraint *given = *constraint;
    if (!given || !given->grammar_digest.len)
        return true;
    kept_grammar *kept = kept_for(memo, link);
    if (given->grammar.len) {
        replace(&kept->digest, given->grammar_digest);
        replace(&kept->grammar, given->grammar);
        return true;
    }
    *storage = *given;
    storage->grammar =
        (ProtobufCBinaryData){.len = kept->grammar.length, .data = (uint8_t *)kept->grammar.data};
    *constraint = storage;
    return kept->digest.length == given->grammar_digest.len &&
           !memcmp(buf_text(&kept->digest), given->grammar_digest.data, kept->digest.length);
}
