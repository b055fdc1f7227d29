#include "base/random.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

/* Two pictures, early and late in a prompt that is otherwise the same for everyone. */
enum { TOPIC = 7, N_PROMPT = 1000, EARLY = 10, LATE = 700, SIDE = 12, CELL_BYTES = 3 << 13 };
enum { IMAGE_BYTES = SIDE * SIDE * CELL_BYTES };

static uint8_t pixels[IMAGE_BYTES];

static prompt_image_vec pictures(uint8_t early, uint8_t late)
{
    prompt_image_vec images = {0};
    vec_push(&images, (prompt_image){EARLY, SIDE, SIDE, {{early}}, pixels});
    vec_push(&images, (prompt_image){LATE, SIDE, SIDE, {{late}}, pixels});
    return images;
}

static fake_client *ask(world *w, uint8_t early, uint8_t late, uint32_t max_tokens)
{
    fake_client *client = world_add_client(w, TOPIC, N_PROMPT, N_PROMPT);
    client->images = pictures(early, late);
    client->cell_bytes = CELL_BYTES;
    client_ask(client, max_tokens);
    world_run(w, 100);
    return client;
}

static void announce(fake_worker *fake, uint8_t early, uint8_t late)
{
    prompt_image_vec images = pictures(early, late);
    fake_worker_announce_images(fake, TOPIC, N_PROMPT - 1, &images, true);
    vec_free(&images);
    world_run(fake->world, 100);
}

static world *create(split_mode split, size_t n_prefill, size_t n_decode)
{
    world *w = world_create(split, 1);
    for (size_t i = 0; i < n_prefill + n_decode; i++)
        world_add_worker(w, i < n_prefill ? AS_PREFILL : AS_DECODE)->status.prefix_cache = true;
    world_run(w, 100);
    return w;
}

static void a_question_goes_to_the_worker_with_its_images(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 3);
    for (uint8_t i = 0; i < 3; i++)
        announce(w->workers.items[i], i, 9);
    for (uint8_t i = 3; i-- > 0;) {
        assert_int_equal(ask(w, i, 9, 3)->route.decode, w->workers.items[i]->id);
        assert_int_equal(ask(w, i, 8, 3)->route.decode, w->workers.items[i]->id);
    }
    world_finish(w);
}

static void a_prompt_with_images_weighs_more_than_longer_text(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 2);
    fake_client *pictured = world_add_client(w, TOPIC, N_PROMPT, N_PROMPT);
    pictured->images = pictures(1, 2);
    client_ask(pictured, 3);
    const fake_client *text = world_ask_about(w, 1, 0, N_PROMPT + 100, 3);
    const fake_client *next = world_ask_about(w, 2, 0, N_PROMPT, 3);
    world_run(w, 100);
    assert_int_not_equal(pictured->route.decode, text->route.decode);
    assert_int_equal(next->route.decode, text->route.decode);
    world_finish(w);
}

static void the_last_tokens_of_an_image_go_to_the_worker_that_encoded_it(void **state)
{
    (void)state;
    enum { N_CACHED = 13 * 64 };
    world *w = create(SPLIT_AUTO, 1, 1);
    fake_client *client = world_add_client(w, TOPIC, N_PROMPT, N_CACHED + 60);
    client->images = pictures(1, 2);
    for (size_t i = 0; i < 2; i++) {
        fake_worker_announce_images(w->workers.items[i], TOPIC, N_CACHED, &client->images, true);
        w->workers.items[i]->n_held_tokens = N_CACHED;
    }
    world_run(w, 100);
    client_ask(client, 3);
    world_run(w, 100);
    assert_true(client->finished && client->route.prefill);
    world_finish(w);
}

static void wanted_pixels_come_once_in_pieces_and_wait_for_a_full_link(void **state)
{
    (void)state;
    for (size_t i = 0; i < IMAGE_BYTES; i++)
        pixels[i] = (uint8_t)random_mix(i);
    world *w = create(SPLIT_NEVER, 0, 1);
    fake_worker *fake = w->workers.items[0];
    ask(w, 1, 2, 1000);
    fake->backlogged = true;
    fake_worker_want_pixels(fake, 1, IMAGE_BYTES);
    fake_worker_want_pixels(fake, 1, IMAGE_BYTES);
    world_run(w, 100);
    assert_int_equal(fake->pixels.length, 0);
    fake->backlogged = false;
    world_run(w, 200);
    assert_int_equal(fake->pixels.length, IMAGE_BYTES);
    assert_memory_equal(fake->pixels.data, pixels, IMAGE_BYTES);
    world_finish(w);
}

static void no_piece_follows_a_cancellation(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 1);
    fake_worker *fake = w->workers.items[0];
    fake_client *client = ask(w, 1, 2, 1000);
    fake_worker_want_pixels(fake, 0, IMAGE_BYTES);
    while (!fake->pixels.length)
        world_run(w, STEP_MS);
    client_leave(client);
    world_run(w, 200);
    assert_in_range(fake->pixels.length, 1, IMAGE_BYTES - 1);
    world_finish(w);
}

static void wanting_what_the_request_lacks_breaks_the_attempt(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 1);
    fake_worker *fake = w->workers.items[0];
    const fake_client *client = ask(w, 1, 2, 1000);
    fake_worker_want_pixels(fake, 2, IMAGE_BYTES);
    world_run(w, 200);
    fake_worker_want_pixels(fake, 1, IMAGE_BYTES + 1);
    world_run(w, 200);
    assert_int_equal(client->n_broken, 2);
    assert_int_equal(fake->pixels.length, 0);
    world_finish(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_question_goes_to_the_worker_with_its_images),
        cmocka_unit_test(a_prompt_with_images_weighs_more_than_longer_text),
        cmocka_unit_test(the_last_tokens_of_an_image_go_to_the_worker_that_encoded_it),
        cmocka_unit_test(wanted_pixels_come_once_in_pieces_and_wait_for_a_full_link),
        cmocka_unit_test(no_piece_follows_a_cancellation),
        cmocka_unit_test(wanting_what_the_request_lacks_breaks_the_attempt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
