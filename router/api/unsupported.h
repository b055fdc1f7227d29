/* Fields that other servers honour and that would change the answer. Ignoring them would mislead. */
#pragma once

#include "router/api/fields.h"

/* False, naming the field, if the request uses one. */
bool unsupported_check(const fields *request, bool chat);
