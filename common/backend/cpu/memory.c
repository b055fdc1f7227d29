#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"

enum {
    BLOCK_ALIGN = 256,
    HUGE_PAGE_BYTES = 2 << 20,
    SLAB_BYTES = 64 << 20,
};

void *scratch_get(scratch *s, size_t count, size_t size)
{
    if (!s->data || count * size > s->bytes) {
        free(s->data);
        s->bytes = ROUND_UP(count * size + count * size / 4 + 1, CACHE_LINE_BYTES);
        s->data = aligned_alloc(CACHE_LINE_BYTES, s->bytes);
        CHECK(s->data);
    }
    return s->data;
}

static char *map_zeros(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* The mapping's size is kept in front of the block. */
void *cpu_alloc(backend *b, size_t bytes)
{
    (void)b;
    size_t mapped_bytes = bytes + BLOCK_ALIGN;
    char *mapping = mapped_bytes > bytes ? map_zeros(mapped_bytes) : NULL;
    if (!mapping)
        return NULL;
    memcpy(mapping, &mapped_bytes, sizeof mapped_bytes);
    return mapping + BLOCK_ALIGN;
}

void cpu_release(backend *b, void *memory)
{
    (void)b;
    if (!memory)
        return;
    char *mapping = (char *)memory - BLOCK_ALIGN;
    size_t mapped_bytes;
    memcpy(&mapped_bytes, mapping, sizeof mapped_bytes);
    munmap(mapping, mapped_bytes);
}

void cpu_memory(backend *b, size_t *free_bytes, size_t *total_bytes)
{
    (void)b;
    *free_bytes = memory_available();
    *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

/* Weights lie side by side in huge pages, which load with fewer faults and stream with fewer TLB misses. */
static bool add_slab(cpu_backend *cpu, size_t least_bytes)
{
    /* Weights are all touched, so running short must be an error now and not a kill later. */
    size_t available = memory_available();
    if (least_bytes > available)
        return false;
    weight_slab slab = {.bytes = MAX(least_bytes, MIN(available, SLAB_BYTES)) + HUGE_PAGE_BYTES};
    slab.data = map_zeros(slab.bytes);
    if (!slab.data)
        return false;
    slab.used_bytes = -(uintptr_t)slab.data % HUGE_PAGE_BYTES;
    madvise(slab.data, slab.bytes, MADV_HUGEPAGE);
    vec_push(&cpu->slabs, slab);
    return true;
}

void *cpu_weights_alloc(cpu_backend *cpu, size_t bytes)
{
    bytes = ROUND_UP(MAX(bytes, 1), BLOCK_ALIGN);
    weight_slab *slab = cpu->slabs.count ? &cpu->slabs.items[cpu->slabs.count - 1] : NULL;
    if ((!slab || bytes > slab->bytes - slab->used_bytes) && !add_slab(cpu, bytes))
        return NULL;
    slab = &cpu->slabs.items[cpu->slabs.count - 1];
    slab->n_matrices++;
    slab->used_bytes += bytes;
    return slab->data + slab->used_bytes - bytes;
}

void cpu_weights_release(cpu_backend *cpu, const void *weights)
{
    for (size_t i = 0; i < cpu->slabs.count; i++) {
        weight_slab *slab = &cpu->slabs.items[i];
        if ((uintptr_t)weights - (uintptr_t)slab->data < slab->bytes && --slab->n_matrices == 0) {
            munmap(slab->data, slab->bytes);
            vec_remove(&cpu->slabs, i);
            return;
        }
    }
}

void cpu_weights_release_all(cpu_backend *cpu)
{
    for (size_t i = 0; i < cpu->slabs.count; i++)
        munmap(cpu->slabs.items[i].data, cpu->slabs.items[i].bytes);
    vec_free(&cpu->slabs);
}
