/* Prefill attention, and what holds for both kinds. */
#include "tests/kernels/attention_scene.h"

static void prefill_matches_the_plain_twin(void **state)
{
    static const int lengths[] = {1, 63, 64, 65, 129};
    static const span chunks[] = {{3, 0, 65}, {0, 0, 1}, {4, 30, 99}, {1, 0, 63}, {2, 63, 1}};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 256);
        batch b = prefill(&s, chunks, COUNT_OF(chunks));
        assert_matches_twin(&s, &b, 1);
    }
}

static void long_contexts_and_sharp_scores_match_the_plain_twin(void **state)
{
    static const int lengths[] = {2047, 2048, 2049, 2305, 8192, 8193, 8707};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 64);
        for (int i = 0; i < 2; i++, s.scale *= 6) {
            batch prompt = prefill(&s, tails(&s, 2), s.n_sequences),
                  reply = decode(&s, tails(&s, 2), s.n_sequences, 2);
            assert_matches_twin(&s, &prompt, 1);
            assert_matches_twin(&s, &reply, 1);
        }
    }
}

static void empty_batches_write_nothing(void **state)
{
    static const int lengths[] = {1};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, 1, 8);
        batch prompt = prefill(&s, NULL, 0), reply = decode(&s, NULL, 0, 1);
        assert_untouched(&prompt.out, 0, WIDTH_ALIGN);
        assert_untouched(&reply.out, 0, WIDTH_ALIGN);
    }
}

static void prefill_bits_do_not_depend_on_chunks(void **state)
{
    enum { LENGTH = 200 };
    static const int lengths[] = {LENGTH};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, 1, LENGTH);
        s.scale *= 3; /* so that the largest score keeps moving */
        span prompt = {0, 0, LENGTH}, pieces[LENGTH];
        batch whole = prefill(&s, &prompt, 1), together = prefill(&s, pieces, cut(&s, prompt, 70, pieces));
        assert_same_rows(&whole, &together);
        for (int i = 0, n_pieces = cut(&s, prompt, 150, pieces); i < n_pieces; i++) {
            batch alone = prefill_on(s.r->other_threads, &s, &pieces[i], 1);
            assert_same_rows(&whole, &alone);
        }
    }
}

static void hundreds_of_short_chunks_fit_one_batch(void **state)
{
    enum { LENGTH = 330 };
    static const int lengths[] = {LENGTH, 20000};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), LENGTH);
        span prompt = {0, 0, LENGTH}, pieces[LENGTH];
        batch whole = prefill(&s, &prompt, 1), together = prefill(&s, pieces, cut(&s, prompt, 2, pieces));
        assert_same_rows(&whole, &together);
    }
}

static void a_sequence_of_nan_harms_no_other(void **state)
{
    static const int lengths[] = {150, 140, 70};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 128);
        batch prompts = prefill(&s, tails(&s, 40) + 1, 2), replies = decode(&s, tails(&s, 2) + 1, 2, 2);
        for (int position = 0; position < lengths[0]; position++)
            tensor_set(&s.cache, page_tables_row(&s.tables, 0, position) * s.row_width, NAN);
        upload_cache(&s);
        batch all_prompts = prefill(&s, tails(&s, 40), 3), all_replies = decode(&s, tails(&s, 2), 3, 2);
        assert_same_rows(&all_prompts, &prompts);
        assert_same_rows(&all_replies, &replies);
        assert_true(isnan(tensor_at(&all_prompts.out, 0)) && isnan(tensor_at(&all_replies.out, 0)));
    }
}

/* Under MLA, these prefixes take several rounds of expansion, which end at other keys in each batch. */
static void prefill_bits_hold_at_full_size(void **state)
{
    enum { N_TOKENS = 300 };
    static const int lengths[] = {16500, 2200, 700};
    rig_needs_gpu(state);
    for (const shape *sh = full_shapes; sh < full_shapes + COUNT_OF(full_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 1024);
        span *ends = tails(&s, N_TOKENS), pieces[N_TOKENS] = {0};
        batch whole = prefill(&s, ends, s.n_sequences);
        if (!sh->rank)
            assert_matches_twin(&s, &whole, 512);
        for (int i = 0; i < s.n_sequences; i++) {
            int n_pieces = cut(&s, ends[i], 100, pieces);
            batch together = prefill(&s, pieces, n_pieces), alone = prefill(&s, pieces + n_pieces / 2, 1);
            assert_same_rows(&whole, &together);
            assert_same_rows(&whole, &alone);
        }
    }
}

/* A GPU spreads a few rows' keys over its processors, and keeps many rows' keys together. */
static void few_rows_have_the_bits_of_many_in_a_long_context(void **state)
{
    enum { N_TOKENS = 4500, LENGTH = 17000 };
    static const shape wide[] = {{64, 8, 64, 64}, {32, 8, 128, 128}, {16, 2, 256, 256}, {8, 1, 512, 512}};
    static const span few[] = {{0, LENGTH - 1, 1}, {0, 16384 - 41, 90}, {0, LENGTH - N_TOKENS, 700}};
    rig_needs_gpu(state);
    for (const shape *sh = wide; sh < wide + COUNT_OF(wide); sh++) {
        scene s = scene_start(state, sh, &(int){LENGTH}, 1, N_TOKENS);
        s.scale *= 3;
        batch many = prefill(&s, tails(&s, N_TOKENS), 1), together = prefill(&s, few, COUNT_OF(few));
        assert_matches_twin(&s, &together, 256);
        assert_same_rows(&many, &together);
    }
}

static void outputs_are_gated_and_coded(void **state)
{
    static const int lengths[] = {3, 100, 300, 1700};
    for (const shape *sh = shapes; sh->rank == 0; sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 128);
        batch prompts = prefill(&s, tails(&s, 37), 3),
              replies = decode(&s, tails(&s, 2), s.n_sequences, RAGGED);
        assert_gated_and_coded(&s, &prompts);
        assert_gated_and_coded(&s, &replies);
    }
}

static void a_gpu_refuses_a_head_size_by_name(void **state)
{
    rig_needs_gpu(state);
    backend_limits limits = {.max_rows = 8,
                             .max_decode_rows = 8,
                             .max_context = 64,
                             .vocab = 64,
                             .width = 64,
                             .n_heads = 2,
                             .n_kv_heads = 2,
                             .qk_dim = 520,
                             .v_dim = 520};
    error err;
    backend *device = backend_open_cuda(0, &err);
    assert_ok(device, err);
    bool prepared = device->prepare(device, &limits, &err);
    device->close(device);
    assert_false(prepared);
    assert_contains(err.message, "head size of 520");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prefill_matches_the_plain_twin),
        cmocka_unit_test(long_contexts_and_sharp_scores_match_the_plain_twin),
        cmocka_unit_test(empty_batches_write_nothing),
        cmocka_unit_test(prefill_bits_do_not_depend_on_chunks),
        cmocka_unit_test(hundreds_of_short_chunks_fit_one_batch),
        cmocka_unit_test(outputs_are_gated_and_coded),
        cmocka_unit_test(a_sequence_of_nan_harms_no_other),
        cmocka_unit_test(prefill_bits_hold_at_full_size),
        cmocka_unit_test(few_rows_have_the_bits_of_many_in_a_long_context),
        cmocka_unit_test(a_gpu_refuses_a_head_size_by_name),
    };
    int failed = run_kernel_tests(tests);
    print_message("with FP8 KV\n");
    in_fp8 = true;
    return run_kernel_tests(tests) || failed;
}
