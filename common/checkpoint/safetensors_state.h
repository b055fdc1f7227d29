/* An open checkpoint, for safetensors.c and fingerprint.c. */
#pragma once

#include "base/vec.h"
#include "checkpoint/safetensors.h"

enum { MAX_TENSOR_RANK = 8 };

typedef struct {
    char *name;
    char *data;
    size_t size;
} shard;

typedef struct {
    char *name;
    char type_name[16];
    int rank;
    int64_t shape[MAX_TENSOR_RANK];
    const char *data;
    size_t size;
} tensor_entry;

struct safetensors {
    VEC(shard) shards;
    VEC(tensor_entry) entries; /* sorted by name */
};
