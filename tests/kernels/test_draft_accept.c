#include "tests/kernels/harness.h"

enum { N_GROUPS = 5, GROUP_ROWS = 3, N_DRAFTS = 2, NONE = NO_POSITION };

#define UPLOAD(r, array) rig_upload((r), (array), sizeof(array))
#define assert_device_equal(r, device, array)                                                                \
    assert_memory_equal(rig_download((r), (device), sizeof(array)), (array), sizeof(array))

static void drafts_are_accepted_up_to_the_first_disagreement(void **state)
{
    /* All agree; the first differs though the second agrees; the second differs; a short group; padding. */
    static const int32_t tokens[N_GROUPS][GROUP_ROWS] = {
        {1, 2, 3}, {1, 9, 3}, {1, 2, 9}, {1, 2, 3}, {0, 0, 0}};
    static const int32_t sampled[N_GROUPS][GROUP_ROWS] = {
        {2, 3, 4}, {2, 3, 5}, {2, 3, 6}, {2, 3, 0}, {0, 0, 0}};
    static const int32_t positions[N_GROUPS][GROUP_ROWS] = {
        {10, 11, 12}, {20, 21, 22}, {30, 31, 32}, {40, 41, NONE}, {NONE, NONE, NONE}};
    static const int32_t next[N_GROUPS][GROUP_ROWS] = {
        {-1, -1, -1}, {7, -1, -1}, {-1, 8, -1}, {-1, -1, 0}, {0, 0, 0}};
    static const int32_t limits[N_GROUPS] = {100, 21, 31, 43, 100}, zeros[N_DRAFTS * N_GROUPS];

    static const int32_t next_after[N_GROUPS][GROUP_ROWS] = {
        {2, 3, 4}, {7, 3, 5}, {2, 8, 6}, {2, 3, 0}, {0, 0, 0}};
    static const int32_t last_rows[N_GROUPS] = {2, 3, 7, 10, 12}, last_tokens[N_GROUPS] = {4, 2, 3, 3, 0};
    static const int32_t draft_positions[N_DRAFTS][N_GROUPS] = {{12, 20, NONE, 41, NONE},
                                                                {13, NONE, NONE, 42, NONE}};

    rig *r = rig_start(state, NULL);
    draft_accept_op op = {
        .tokens = UPLOAD(r, tokens),
        .sampled = UPLOAD(r, sampled),
        .positions = UPLOAD(r, positions),
        .next_tokens = UPLOAD(r, next),
        .limits = UPLOAD(r, limits),
        .last_rows = UPLOAD(r, zeros),
        .last_tokens = UPLOAD(r, zeros),
        .draft_positions = UPLOAD(r, zeros),
        .n_groups = N_GROUPS,
        .group_rows = GROUP_ROWS,
        .n_drafts = N_DRAFTS,
    };
    r->b->draft_accept(r->b, &op);
    assert_device_equal(r, op.next_tokens, next_after);
    assert_device_equal(r, op.last_rows, last_rows);
    assert_device_equal(r, op.last_tokens, last_tokens);
    assert_device_equal(r, op.draft_positions, draft_positions);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(drafts_are_accepted_up_to_the_first_disagreement)};
    return run_kernel_tests(tests);
}
