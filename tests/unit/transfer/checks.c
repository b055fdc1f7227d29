#include "tests/unit/transfer/checks.h"

static transfer_event assert_outcome(rig *r, uint64_t id, transfer_outcome outcome)
{
    rig_event e = rig_next_event(r, PATIENCE_MS);
    assert_true(e.came);
    if (e.event.id != id || e.event.outcome != outcome)
        fail_msg("transfer %d ended with outcome %d (%s); wanted %d with %d", (int)e.event.id,
                 e.event.outcome, e.event.cause.message, (int)id, outcome);
    assert_true(e.record_intact);
    return e.event;
}

transfer_event assert_done(rig *r, uint64_t id)
{
    return assert_outcome(r, id, TRANSFER_DONE);
}

void assert_cancelled(rig *r, uint64_t id)
{
    assert_outcome(r, id, TRANSFER_CANCELLED);
}

void assert_failed(rig *r, uint64_t id, const char *cause_part)
{
    transfer_event event = assert_outcome(r, id, TRANSFER_FAILED);
    assert_contains(event.cause.message, cause_part);
}

void assert_untouched(rig *r, span pages)
{
    assert_true(rig_holds(r, pages, r, pages));
}

void close_quiet(rig *r)
{
    assert_false(rig_next_event(r, 5).came);
    rig_close(r);
}
