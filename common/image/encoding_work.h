/* What the image encoder adds to a prompt's work, as routers charge it and workers report it. */
#pragma once

#include "kv/prompt_image.h"
#include "kv/prompt_work.h"

/* Of the images that begin at `position` or later; `images` may be NULL. Each counts as a prompt of its own
 * length, which by arithmetic is within a factor of three for Qwen3-VL-8B, from 1,000 tokens up. */
static inline prompt_work encoding_work_from(const prompt_image_vec *images, int64_t position)
{
    prompt_work work = {0};
    for (size_t i = 0; images && i < images->count; i++)
        if (images->items[i].position >= position)
            work = prompt_work_plus(work, prompt_work_between(0, prompt_image_tokens(&images->items[i])));
    work.n_prompts = 0;
    return work;
}

/* All that is left of a prompt from `position` on. */
static inline prompt_work prompt_work_left(const prompt_image_vec *images, int64_t position, int64_t n_prompt)
{
    return prompt_work_plus(prompt_work_between(position, n_prompt), encoding_work_from(images, position));
}
