/* The image encoder's operations on a CPU. */
#pragma once

#include "backend/cpu/cpu.h"
#include "backend/ops_vision.h"

extern const vision_ops cpu_vision_ops;

vision_attention *cpu_vision_attention_open(backend *b, vision_attention_kind kind,
                                            const vision_attention_spec *spec, error *err);
