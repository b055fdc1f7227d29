/* The process around a role: flags, start-up, signals and the engine loop. */
#pragma once

#include "schedule/role.h"

/* Returns the exit status. The first SIGTERM or SIGINT lets requests finish; a second one does not. */
int worker_main(const role_type *type, int argc, char **argv);
