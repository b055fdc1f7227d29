#include "schedule/pixel_store.h"

typedef struct held_image {
    digest content;
    int n_tokens;
    uint8_t *pixels;
    size_t n_bytes, n_received;
    uint64_t asker; /* the request under which the pieces come */
    uint32_t index; /* among the asker's images */
    bool is_needed, has_asker;
} held_image;

void pixel_store_free(pixel_store *store)
{
    for (size_t i = 0; i < store->images.count; i++)
        free(store->images.items[i].pixels);
    vec_free(&store->images);
}

static held_image *find(const pixel_store *store, const prompt_image *image)
{
    for (size_t i = 0; i < store->images.count; i++) {
        held_image *held = &store->images.items[i];
        if (held->n_tokens == prompt_image_tokens(image) && digest_equal(&held->content, &image->content))
            return held;
    }
    return NULL;
}

static size_t first_needed(const sequence *seq)
{
    size_t index = 0;
    while (index < seq->images.count && prompt_image_end(&seq->images.items[index]) <= seq->n_computed)
        index++;
    return index;
}

static bool knows_all(const pixel_store *store, const sequence *seq)
{
    for (size_t i = first_needed(seq); i < seq->images.count; i++)
        if (!find(store, &seq->images.items[i]))
            return false;
    return true;
}

/* A prompt has all its images or none, since those that wait with some could keep each other out for ever. */
static void keep_images_of(pixel_store *store, const sequence *seq)
{
    if (!knows_all(store, seq))
        return;
    for (size_t i = first_needed(seq); i < seq->images.count; i++) {
        held_image *held = find(store, &seq->images.items[i]);
        held->is_needed = true;
        held->has_asker |= held->asker == seq->id;
    }
}

/* Returns the tokens of those that are left. */
static int64_t drop_unneeded(pixel_store *store, const sequence_vec *prompts)
{
    for (size_t i = 0; i < store->images.count; i++)
        store->images.items[i].is_needed = store->images.items[i].has_asker = false;
    for (size_t i = 0; i < prompts->count; i++)
        keep_images_of(store, prompts->items[i]);
    int64_t n_tokens = 0;
    size_t n_kept = 0;
    for (size_t i = 0; i < store->images.count; i++) {
        held_image held = store->images.items[i];
        if (held.is_needed) {
            store->images.items[n_kept++] = held;
            n_tokens += held.n_tokens;
        } else {
            free(held.pixels);
        }
    }
    store->images.count = n_kept;
    return n_tokens;
}

static held_image *add(pixel_store *store, const pixel_source *source, const prompt_image *image)
{
    held_image held = {.content = image->content, .n_tokens = prompt_image_tokens(image)};
    held.n_bytes = held.n_tokens * source->token_bytes;
    held.pixels = xmalloc(held.n_bytes);
    vec_push(&store->images, held);
    return &store->images.items[store->images.count - 1];
}

static void ask(const pixel_source *source, const sequence *seq, size_t index, held_image *held)
{
    Wire__WantPixels want = WIRE__WANT_PIXELS__INIT;
    want.id = held->asker = seq->id;
    want.image = held->index = (uint32_t)index;
    want.n_bytes = held->n_bytes;
    held->n_received = 0;
    held->has_asker = true;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_WANT_PIXELS;
    message.want_pixels = &want;
    source->send(source->links, seq->link, &message);
}

/* Asks for the images that are new, or whose asker has gone. True if none is still to come. */
static bool lend(pixel_store *store, const pixel_source *source, sequence *seq, int64_t *n_tokens)
{
    bool has_all = true;
    for (size_t i = first_needed(seq); i < seq->images.count; i++) {
        prompt_image *image = &seq->images.items[i];
        held_image *held = find(store, image);
        if (!held) {
            held = add(store, source, image);
            *n_tokens += held->n_tokens;
        }
        bool is_whole = held->n_received == held->n_bytes;
        if (!is_whole && !held->has_asker)
            ask(source, seq, i, held);
        image->pixels = is_whole ? held->pixels : NULL;
        has_all &= is_whole;
    }
    return has_all;
}

void pixel_store_gather(pixel_store *store, const pixel_source *source, sequence_vec *prompts)
{
    int64_t n_tokens = drop_unneeded(store, prompts);
    size_t n_ready = 0;
    for (size_t i = 0; i < prompts->count; i++) {
        sequence *seq = prompts->items[i];
        for (size_t index = 0; index < seq->images.count; index++)
            seq->images.items[index].pixels = NULL;
        if ((n_tokens < source->enough_tokens || knows_all(store, seq)) &&
            lend(store, source, seq, &n_tokens))
            prompts->items[n_ready++] = seq;
    }
    prompts->count = n_ready;
}

/* A router that hears a request twice starts again, and may cut the image at other places. */
static bool extends(const held_image *held, const Wire__Pixels *piece)
{
    return piece->offset <= held->n_received && piece->data.len > held->n_received - piece->offset &&
           piece->data.len <= held->n_bytes - piece->offset;
}

void pixel_store_receive(pixel_store *store, const Wire__Pixels *piece)
{
    for (size_t i = 0; i < store->images.count; i++) {
        held_image *held = &store->images.items[i];
        if (held->asker == piece->id && held->index == piece->image && extends(held, piece)) {
            memcpy(held->pixels + piece->offset, piece->data.data, piece->data.len);
            held->n_received = piece->offset + piece->data.len;
        }
    }
}
