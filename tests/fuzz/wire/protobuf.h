/* Protobuf messages as sections of an input. */
#pragma once

#include "baton.pb-c.h"
#include "tests/fuzz/fuzz.h"

/* ID_MARK + N stands for the id of a router's Nth attempt, which a fuzzer could never guess. */
#define ID_MARK UINT64_C(0x4449444944494400)

/* Appends the message and a cut. */
void protobuf_add_section(buf *input, const ProtobufCMessage *message);

/* Drops, repeats or sets one field at any depth. It goes by the descriptor, so it knows new fields too. */
bool protobuf_mutate(const ProtobufCMessageDescriptor *type, text_span packed, uint64_t *random, buf *out);
