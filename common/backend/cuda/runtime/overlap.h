/* Lets a kernel run beside the one before it, where neither touches what the other writes.
 *
 * A launcher may declare all that its kernel touches, weights aside. The declaration is tied to the kernel's
 * node in the graph being recorded, so any other work that comes between, ours or a library's, voids it. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

typedef struct {
    const void *start;
    size_t bytes;
} extent;

enum { MAX_EXTENTS = 3 };

typedef struct {
    extent reads[MAX_EXTENTS], writes[MAX_EXTENTS];
} footprint;

/* Before a launch. If so, the kernel may put off `await_inputs`, but must still call it before it ends. */
bool cuda_may_overlap(const footprint *next, cudaStream_t stream);

/* Straight after a launch. */
void cuda_declare(const footprint *launched, cudaStream_t stream);
