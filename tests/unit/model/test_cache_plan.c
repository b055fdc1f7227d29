#include "base/macros.h"
#include "base/random.h"
#include "model/cache_plan.h"
#include "tests/unit/unit.h"

static void only_layers_with_rows_of_their_own_get_a_layer_of_the_pages(void **state)
{
    (void)state;
    const layer_cache hybrid[] = {{0}, {.row_bytes = 48}, {0}, {.row_bytes = 48}};
    cache_plan plan = cache_plan_make(hybrid, COUNT_OF(hybrid));
    assert_int_equal(cache_plan_store(&plan).n_layers, 2);
    assert_int_equal(cache_plan_store(&plan).layer_page_bytes, 48 * PAGE_TOKENS);
    assert_int_equal(cache_plan_state_pages(&plan), 0);

    const layer_cache packed[] = {{0}, {.packed_bytes = 20000}, {.packed_bytes = 600}};
    plan = cache_plan_make(packed, COUNT_OF(packed));
    assert_int_equal(cache_plan_store(&plan).n_layers, 1);
    assert_int_equal(cache_plan_store(&plan).layer_page_bytes, 20600);
}

/* Slots of one size are numbered as if every piece held only those. */
static size_t slot_start(const cache_plan *plan, state_slots slots, int index)
{
    size_t in_piece = plan->piece_bytes / slots.slot_bytes, slot = slots.first_slot + index;
    return slot / in_piece * plan->piece_bytes + slot % in_piece * slots.slot_bytes;
}

static void slots_of_any_sizes_never_overlap_and_lie_within_the_states_pages(void **state)
{
    (void)state;
    const layer_cache layers[] = {{.row_bytes = 16}, {.row_bytes = 16}, {.row_bytes = 16}};
    cache_plan plan = cache_plan_make(layers, COUNT_OF(layers));
    uint64_t random = 1;
    size_t end = 0;
    for (int i = 0; i < 1000; i++) {
        int count = 1 + (int)random_below(&random, 9),
            bytes = 1 + (int)random_below(&random, plan.piece_bytes);
        state_slots slots = cache_plan_take_state(&plan, count, bytes);
        assert_true(slot_start(&plan, slots, 0) >= end);
        end = slot_start(&plan, slots, count - 1) + bytes;
        assert_true(end <= (size_t)cache_plan_state_pages(&plan) * plan.n_layers * plan.piece_bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_layers_with_rows_of_their_own_get_a_layer_of_the_pages),
        cmocka_unit_test(slots_of_any_sizes_never_overlap_and_lie_within_the_states_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
