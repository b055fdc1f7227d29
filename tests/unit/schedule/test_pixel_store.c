#include "schedule/pixel_store.h"
#include "tests/unit/unit.h"

/* Images of two tokens, and room for two of them. */
enum { N_PROMPTS = 3, IMAGE_TOKENS = 2, TOKEN_BYTES = 2 };

static struct {
    pixel_store store;
    sequence prompts[N_PROMPTS];
    char wants[32]; /* of the last `gather`: each is a request's id and an image's index */
    char ready[N_PROMPTS + 1];
} rig;

static void note_want(void *links, uint32_t link, Wire__ToRouter *message)
{
    (void)links, (void)link;
    char *end = rig.wants + strlen(rig.wants);
    end[0] = (char)message->want_pixels->id;
    end[1] = (char)('0' + message->want_pixels->image);
}

/* Prompts are named by letters from `a`, and `contents` has a character for each image. */
static sequence *show(char id, const char *contents)
{
    sequence *seq = &rig.prompts[id - 'a'];
    seq->id = (uint64_t)id;
    for (int i = 0; contents[i]; i++)
        vec_push(&seq->images,
                 (prompt_image){i * IMAGE_TOKENS, 1, IMAGE_TOKENS, {{(uint8_t)contents[i]}}, NULL});
    return seq;
}

static void gather(const char *ids, const char *wants, const char *ready)
{
    sequence_vec prompts = {0};
    for (; *ids; ids++)
        vec_push(&prompts, &rig.prompts[*ids - 'a']);
    memset(rig.wants, 0, sizeof rig.wants);
    memset(rig.ready, 0, sizeof rig.ready);
    pixel_store_gather(&rig.store, &(pixel_source){TOKEN_BYTES, 2L * IMAGE_TOKENS, NULL, note_want},
                       &prompts);
    for (size_t i = 0; i < prompts.count; i++)
        rig.ready[i] = (char)prompts.items[i]->id;
    vec_free(&prompts);
    assert_string_equal(rig.wants, wants);
    assert_string_equal(rig.ready, ready);
}

static void receive(char id, uint32_t image, size_t offset, const char *bytes)
{
    Wire__Pixels piece = WIRE__PIXELS__INIT;
    piece.id = (uint64_t)id;
    piece.image = image;
    piece.offset = offset;
    piece.data = (ProtobufCBinaryData){strlen(bytes), (uint8_t *)bytes};
    pixel_store_receive(&rig.store, &piece);
}

static int clear(void **state)
{
    (void)state;
    pixel_store_free(&rig.store);
    for (int i = 0; i < N_PROMPTS; i++)
        vec_free(&rig.prompts[i].images);
    memset(&rig, 0, sizeof rig);
    return 0;
}

static void only_a_piece_that_extends_the_image_counts(void **state)
{
    (void)state;
    const sequence *seq = show('a', "X");
    show('b', "");
    gather("ab", "a0", "b");
    receive('a', 0, 2, "??");
    receive('a', 0, 0, "?????");
    receive('a', 1, 0, "??");
    receive('b', 0, 0, "??");
    receive('a', 0, 0, "12");
    receive('a', 0, 0, "??");
    gather("ab", "", "b");
    receive('a', 0, 1, "234");
    gather("ab", "", "ab");
    assert_memory_equal(seq->images.items[0].pixels, "1234", 4);
}

static void prompts_share_an_image_and_another_asks_when_the_first_has_gone(void **state)
{
    (void)state;
    show('a', "X");
    show('b', "XX");
    show('c', "X");
    gather("abc", "a0", "");
    receive('a', 0, 0, "12");
    gather("bc", "b0", "");
    receive('b', 0, 0, "1234");
    gather("bc", "", "bc");
    gather("c", "", "c");
}

static void computed_images_are_not_asked_for_or_kept(void **state)
{
    (void)state;
    sequence *seq = show('a', "XY");
    seq->n_computed = IMAGE_TOKENS + 1;
    gather("a", "a1", "");
    receive('a', 1, 0, "1234");
    gather("a", "", "a");
    gather("", "", "");
    seq->n_computed = 0;
    gather("a", "a0a1", "");
}

static void a_full_store_makes_prompts_wait_and_they_keep_nothing_in_it(void **state)
{
    (void)state;
    show('a', "XYZ");
    show('b', "XYW");
    show('c', "");
    gather("abc", "a0a1a2", "c");
    gather("bc", "b0b1b2", "c");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(only_a_piece_that_extends_the_image_counts, clear),
        cmocka_unit_test_teardown(prompts_share_an_image_and_another_asks_when_the_first_has_gone, clear),
        cmocka_unit_test_teardown(computed_images_are_not_asked_for_or_kept, clear),
        cmocka_unit_test_teardown(a_full_store_makes_prompts_wait_and_they_keep_nothing_in_it, clear),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
