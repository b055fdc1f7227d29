/* The character that keeps text from being read as a control token: see tokenizer_guard. It is a
 * noncharacter, which Unicode sets aside for such internal use. */
#pragma once

#define GUARD "\xef\xb7\x90"

enum { GUARD_CODE_POINT = 0xfdd0, GUARD_BYTES = sizeof GUARD - 1 };
