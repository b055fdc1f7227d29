#include "backend/cuda/runtime/overlap.h"

#include <stdint.h>

typedef struct {
    unsigned long long recording;
    cudaGraphNode_t node; /* NULL outside a recording */
} stream_tail;

static _Thread_local struct {
    stream_tail tail;
    footprint touched;
} declared;

static stream_tail find_tail(cudaStream_t stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    stream_tail tail = {0};
    const cudaGraphNode_t *nodes = NULL;
    size_t n_nodes = 0;
#if CUDART_VERSION >= 13000
    const cudaGraphEdgeData *edges;
    cudaStreamGetCaptureInfo(stream, &status, &tail.recording, NULL, &nodes, &edges, &n_nodes);
#else
    cudaStreamGetCaptureInfo(stream, &status, &tail.recording, NULL, &nodes, &n_nodes);
#endif
    if (status == cudaStreamCaptureStatusActive && n_nodes == 1)
        tail.node = nodes[0];
    return tail;
}

static bool any_meet(const extent *some, const extent *others)
{
    for (const extent *a = some; a < some + MAX_EXTENTS; a++)
        for (const extent *b = others; b < others + MAX_EXTENTS; b++)
            if (a->start && b->start && (uintptr_t)a->start < (uintptr_t)b->start + b->bytes &&
                (uintptr_t)b->start < (uintptr_t)a->start + a->bytes)
                return true;
    return false;
}

bool cuda_may_overlap(const footprint *next, cudaStream_t stream)
{
    stream_tail tail = find_tail(stream);
    const footprint *last = &declared.touched;
    return tail.node && tail.node == declared.tail.node && tail.recording == declared.tail.recording &&
           !any_meet(last->writes, next->reads) && !any_meet(last->writes, next->writes) &&
           !any_meet(last->reads, next->writes);
}

void cuda_declare(const footprint *launched, cudaStream_t stream)
{
    declared.tail = find_tail(stream);
    declared.touched = *launched;
}
