/* The flags of vLLM and SGLang that are more than another spelling of one of ours: those that Baton does not
 * need, those that it cannot honour, and those whose meaning depends on others. */
#pragma once

#include "options/flags.h"
#include "options/options.h"

extern const flag OTHER_SERVERS_FLAGS[];
extern const size_t N_OTHER_SERVERS_FLAGS;

/* Turns `o->borrowed` into Baton's own options, once the whole command line has been read. */
bool other_servers_translate(options *o, buf *notes, error *err);
