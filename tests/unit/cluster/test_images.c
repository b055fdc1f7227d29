#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

/* Two pictures, early and late in a prompt that is otherwise the same for everyone. */
enum { TOPIC = 7, N_PROMPT = 1000, EARLY = 10, LATE = 700, SIDE = 12, CELL_BYTES = 3 };

static prompt_image_vec pictures(uint8_t early, uint8_t late)
{
    static uint8_t pixels[SIDE * SIDE * CELL_BYTES];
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

static void only_the_worker_that_prefills_gets_pixels(void **state)
{
    (void)state;
    world *w = create(SPLIT_ALWAYS, 1, 1);
    assert_true(ask(w, 1, 2, 3)->finished);
    const fake_worker *prefill = w->workers.items[0], *decode = w->workers.items[1];
    assert_string_equal(prefill->images, "PP");
    assert_string_equal(decode->images, "--");
    world_finish(w);
}

static void a_question_goes_to_the_worker_with_its_images_and_leaves_their_pixels_behind(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 3);
    for (uint8_t i = 0; i < 3; i++) {
        announce(w->workers.items[i], i, 9);
        w->workers.items[i]->n_held_tokens = N_PROMPT - 1;
    }
    for (uint8_t i = 3; i-- > 0;) {
        const fake_worker *holder = w->workers.items[i];
        assert_int_equal(ask(w, i, 9, 3)->route.decode, holder->id);
        assert_string_equal(holder->images, "--");
        assert_int_equal(ask(w, i, 8, 3)->route.decode, holder->id);
        assert_string_equal(holder->images, "-P");
    }
    assert_string_equal(w->workers.items[ask(w, 5, 9, 3)->route.decode - 1]->images, "PP");
    world_finish(w);
}

static void a_worker_that_lacks_pixels_gets_them_at_once_and_is_not_blamed(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 2);
    fake_worker *forgetful = w->workers.items[1];
    announce(forgetful, 1, 2);
    const fake_client *client = ask(w, 1, 2, 3);
    assert_true(client->finished);
    assert_int_equal(client->n_broken, 0);
    assert_int_equal(forgetful->n_asked, 2);
    assert_string_equal(forgetful->images, "PP");
    world_finish(w);
}

static void a_worker_that_always_wants_pixels_is_given_up_on(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 1);
    w->workers.items[0]->mood = WANTS_PIXELS;
    const fake_client *client = ask(w, 1, 2, 3);
    world_run(w, 3000);
    assert_true(client->failed);
    assert_int_equal(w->workers.items[0]->n_asked, CLUSTER_MAX_ATTEMPTS);
    world_finish(w);
}

static void a_reply_moves_without_pixels_and_fails_over_with_them(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 3);
    const fake_client *client = ask(w, 1, 2, 1000);
    fake_worker *first = w->workers.items[client->route.decode - 1];
    first->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
    first->next_status_ms = 0;
    world_run(w, 300);
    fake_worker *second = w->workers.items[client->route.decode - 1];
    assert_ptr_not_equal(second, first);
    assert_string_equal(second->images, "--");
    second->dead = true;
    world_run(w, 300);
    const fake_worker *third = w->workers.items[client->route.decode - 1];
    assert_ptr_not_equal(third, second);
    assert_string_equal(third->images, "PP");
    world_finish(w);
}

static void pixels_wait_in_the_router_while_a_worker_has_its_fill(void **state)
{
    (void)state;
    world *w = create(SPLIT_NEVER, 0, 1);
    worker *known = cluster_workers(w->cluster)->items[0];
    known->pixel_bytes += CLUSTER_MAX_PIXEL_BYTES;
    const fake_client *client = ask(w, 1, 2, 3), *text = world_ask(w, 100, 3);
    world_run(w, 2 * CLUSTER_WORKER_WAIT_MS);
    assert_true(text->finished);
    assert_int_equal(client->n_endings, 0);
    known->pixel_bytes -= CLUSTER_MAX_PIXEL_BYTES;
    client = ask(w, 3, 4, 1000);
    assert_true(w->clients.items[0]->finished && client->n_tokens);
    assert_int_equal(known->pixel_bytes, 0);
    world_finish(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_worker_that_prefills_gets_pixels),
        cmocka_unit_test(a_question_goes_to_the_worker_with_its_images_and_leaves_their_pixels_behind),
        cmocka_unit_test(a_worker_that_lacks_pixels_gets_them_at_once_and_is_not_blamed),
        cmocka_unit_test(a_worker_that_always_wants_pixels_is_given_up_on),
        cmocka_unit_test(a_reply_moves_without_pixels_and_fails_over_with_them),
        cmocka_unit_test(pixels_wait_in_the_router_while_a_worker_has_its_fill),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
