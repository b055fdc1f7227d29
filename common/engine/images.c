#include "engine/images.h"

#include "base/macros.h"

bool images_check(const prompt_image_vec *images, const image_rules *rules, const int32_t *prompt,
                  int n_prompt, error *err)
{
    for (size_t i = 0; i < images->count; i++) {
        const prompt_image *image = &images->items[i];
        if (image->position < (i ? prompt_image_end(image - 1) : 0) ||
            image->position > n_prompt - prompt_image_tokens(image))
            return FAIL(err, "image %zu lies outside the prompt, or before the end of another", i + 1);
        for (int at = image->position; at < prompt_image_end(image); at++)
            if (prompt[at] != rules->token)
                return FAIL(err, "image %zu covers a token that is no placeholder", i + 1);
    }
    return true;
}

void images_free(prompt_image_vec *images)
{
    vec_free(images);
}

/* An image's tokens all start from the position of its first, and it counts as long as its longer side. */
void images_shift_positions(const prompt_image_vec *images, int position, int n_tokens, int32_t *shifts)
{
    size_t next = 0;
    for (int shift = 0; n_tokens > 0; n_tokens--, position++, shifts += ROPE_AXES) {
        for (; next < images->count && prompt_image_end(&images->items[next]) <= position; next++) {
            const prompt_image *passed = &images->items[next];
            shift += MAX(passed->n_rows, passed->n_columns) - prompt_image_tokens(passed);
        }
        const prompt_image *image = next < images->count ? &images->items[next] : NULL;
        int cell = image ? MAX(0, position - image->position) : 0, n_columns = image ? image->n_columns : 1;
        shifts[0] = shift - cell;
        shifts[1] = shift - cell + cell / n_columns;
        shifts[2] = shift - cell + cell % n_columns;
    }
}
