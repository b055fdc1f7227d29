/* Assertions on rigs. */
#pragma once

#include "tests/unit/transfer/rig.h"
#include "tests/unit/unit.h"

/* For what must come; only a failing test waits this long. */
enum { PATIENCE_MS = 30000 };

/* The next event must be this one. */
transfer_event assert_done(rig *r, uint64_t id);
void assert_cancelled(rig *r, uint64_t id);
void assert_failed(rig *r, uint64_t id, const char *cause_part);

void assert_untouched(rig *r, span pages);

/* No further event may be waiting. */
void close_quiet(rig *r);
