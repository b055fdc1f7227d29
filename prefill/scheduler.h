/* The prefill role: computes prompts in chunks, and hands each chunk's pages to the transfer while the next
 * one computes. It never samples. */
#pragma once

#include "schedule/role.h"

extern const role_type PREFILL_ROLE;
