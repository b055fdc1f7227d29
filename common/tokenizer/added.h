/* Added tokens, which are cut out of the text before anything else splits it. */
#pragma once

#include "base/idmap.h"
#include "tokenizer/vocabulary.h"

typedef struct {
    int32_t id;
    bool lstrip, rstrip; /* takes the white space on that side with it */
    bool single_word;    /* does not match next to a word character */
    bool control;        /* markup, not a piece of ordinary text */
} added_token;

/* A trie. A zeroed one is empty. */
typedef struct {
    VEC(struct added_node *) nodes;
    idmap children;
    bool first_bytes[256];
} added_set;

/* `text` is not empty. Replaces an earlier token with the same text. */
void added_set_put(added_set *set, text_span text, added_token token);
void added_set_free(added_set *set);

/* The id of the token with exactly this text, or NO_TOKEN. */
int32_t added_set_find(const added_set *set, text_span text);

/* Whether a control token starts at byte `start`, or would if the text went on. */
bool added_set_meets_control(const added_set *set, text_span text, size_t start);

/* A walk over valid UTF-8. Set the first two members and zero the rest. */
typedef struct {
    const added_set *set;
    text_span text;
    size_t searched, consumed, spaces_end;
} added_walk;

/* Gives the text before the next token, leftmost and then longest, and returns that token. At the end it
 * gives the rest and returns NO_TOKEN. */
int32_t added_walk_next(added_walk *walk, text_span *before);
