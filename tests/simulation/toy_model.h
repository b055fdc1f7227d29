/* A model of integers that runs steps in place of the runner. Each draw depends on every KV row before it,
 * read through the page table, so any wrong, stale or missing row changes the reply. */
#pragma once

#include "engine/sequence.h"

enum { TOY_VOCAB = 50, TOY_WIDTH = sizeof(uint64_t) / sizeof(bf16) };

/* An image's token has one byte of pixels, on which its row depends. */
enum { TOY_IMAGE_TOKEN = 1, TOY_IMAGE_SIDE = 9, TOY_PIECE_BYTES = 16 };

typedef struct {
    uint64_t main, draft;
    bool spoilt; /* as by a NaN: whatever reads it draws wrongly, and says so */
} toy_row;

typedef struct {
    toy_row rows[PAGE_TOKENS];
} toy_page;

typedef struct {
    toy_page *pages;
    VEC(int32_t) sampled;
    VEC(token_scores) scores;
} toy_model;

/* Asserts that the step keeps to the limits, and that the draft rows which it reads are right. */
void toy_run(toy_model *model, const step_limits *limits, step *s);

/* Appends `count` tokens to a prompt, with no pages, batches or drafts. */
void toy_generate(token_vec *tokens, const prompt_image_vec *images, uint64_t seed, int count);
