#include "checkpoint/fingerprint.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/sha256.h"
#include "checkpoint/overrides.h"
#include "checkpoint/safetensors_state.h"

enum { SAMPLE_BYTES = 4096, SPREAD_SAMPLES = 8192 };

typedef struct {
    const char *data;
    size_t size;
} sample;

typedef VEC(sample) sample_vec;

/* The middle of each stride: a tensor's ends are often padding, or rows of tokens that are never trained. */
static sample_vec choose_samples(const safetensors *files)
{
    size_t total = 0;
    for (size_t i = 0; i < files->entries.count; i++)
        total += files->entries.items[i].size;
    size_t stride = MAX(total / SPREAD_SAMPLES, (size_t)SAMPLE_BYTES);
    sample_vec samples = {0};
    for (size_t i = 0; i < files->entries.count; i++) {
        const tensor_entry *e = &files->entries.items[i];
        for (size_t first = 0; first < e->size; first += stride) {
            size_t span = MIN(stride, e->size - first), size = MIN(span, (size_t)SAMPLE_BYTES);
            vec_push(&samples, (sample){.data = e->data + first + (span - size) / 2, .size = size});
        }
    }
    return samples;
}

static void advise_shards(const safetensors *files, int advice)
{
    for (size_t i = 0; i < files->shards.count; i++)
        madvise(files->shards.items[i].data, files->shards.items[i].size, advice);
}

/* Readahead would bring in up to megabytes around each sample. Asking for all of them first keeps many reads
 * in flight, which a network file system needs. */
static void add_samples(sha256 *hash, const safetensors *files)
{
    sample_vec samples = choose_samples(files);
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    advise_shards(files, MADV_RANDOM);
    for (size_t i = 0; i < samples.count; i++) {
        size_t lead = (uintptr_t)samples.items[i].data % page_bytes;
        madvise((void *)(samples.items[i].data - lead), lead + samples.items[i].size, MADV_WILLNEED);
    }
    for (size_t i = 0; i < samples.count; i++)
        sha256_add(hash, samples.items[i].data, samples.items[i].size);
    advise_shards(files, MADV_NORMAL);
    vec_free(&samples);
}

static void add_tensors(sha256 *hash, const safetensors *files)
{
    for (size_t i = 0; i < files->entries.count; i++) {
        const tensor_entry *e = &files->entries.items[i];
        sha256_add(hash, e->name, strlen(e->name) + 1);
        sha256_add(hash, e->type_name, sizeof e->type_name);
        sha256_add(hash, e->shape, sizeof e->shape);
    }
    add_samples(hash, files);
}

/* Its values, not its spelling. */
static bool add_config(sha256 *hash, const char *model_dir, const char *overrides, error *err)
{
    json_t *config = config_json_read(model_dir, overrides, err);
    if (!config)
        return false;
    char *text = json_dumps(config, JSON_COMPACT | JSON_SORT_KEYS);
    CHECK(text);
    sha256_add(hash, text, strlen(text) + 1);
    free(text);
    json_decref(config);
    return true;
}

bool fingerprint_weights(const char *model_dir, const char *overrides, const safetensors *files,
                         weights_name *out, error *err)
{
    sha256 *hash = sha256_create();
    bool ok = add_config(hash, model_dir, overrides, err);
    if (ok && files)
        add_tensors(hash, files);
    digest whole = sha256_finish(hash);
    sha256_free(hash);
    char hex[SHA256_HEX_SIZE];
    digest_to_hex(&whole, hex);
    snprintf(out->text, sizeof out->text, files ? "%.16s" : "random-%.8s", hex);
    return ok;
}
