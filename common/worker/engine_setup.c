#include "worker/engine_setup.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/macros.h"
#include "hub/hub.h"

enum {
    MAX_CHUNKS = 256,
    MAX_AUTO_DRAFTS = 3,
    MIN_EDITS = 1 << 21,
    MAX_POOL_PAGES = 1 << 20,
};

typedef struct {
    int chunk_tokens, max_batch;
    size_t overhead_bytes; /* what we do not count: the runtime, kernels' scratch, graphs and staging */
} device_defaults;

static const device_defaults CPU_DEFAULTS = {256, 128, (size_t)384 << 20};
static const device_defaults GPU_DEFAULTS = {4096, 256, (size_t)2 << 30};

static const device_defaults *defaults_of(const backend *b)
{
    return b->is_gpu ? &GPU_DEFAULTS : &CPU_DEFAULTS;
}

static double gigabytes(size_t bytes)
{
    return (double)bytes / 1e9;
}

static bool choose_limits(engine *e, const options *flags, bool samples, const safetensors *files, error *err)
{
    const device_defaults *defaults = defaults_of(e->backend);
    step_limits *limits = &e->limits;
    if (flags->max_context > e->config.max_context)
        return FAIL(err, "--max-context %d is beyond the model's limit of %d", flags->max_context,
                    e->config.max_context);
    limits->max_context = flags->max_context ? flags->max_context : e->config.max_context;
    limits->max_prompt_tokens = flags->chunk_tokens ? flags->chunk_tokens : defaults->chunk_tokens;
    limits->max_chunks = MIN(MAX_CHUNKS, limits->max_prompt_tokens);
    limits->drafting = flags->draft_tokens != 0 && model_has_draft_layer(&e->config, files);
    if (!samples)
        return true;
    limits->max_groups = flags->max_batch ? flags->max_batch : defaults->max_batch;
    limits->max_edits = MAX(MIN_EDITS, MAX_GROUP_ROWS * e->config.vocab);
    if (limits->drafting) {
        bool adaptive = flags->draft_tokens == DRAFT_TOKENS_AUTO;
        limits->min_drafts = adaptive ? 0 : flags->draft_tokens;
        limits->max_drafts = adaptive ? MAX_AUTO_DRAFTS : flags->draft_tokens;
    }
    return true;
}

static bool choose_fp8_kv(const backend *b, const options *flags)
{
    if (flags->kv_dtype != KV_DTYPE_FP8)
        return false;
    const char *setting = getenv("BATON_NO_FP8");
    bool forced = setting && *setting && strcmp(setting, "0") != 0;
    if (!forced && !b->lacks_fp8)
        return true;
    log_warn("--kv-dtype fp8 falls back to bf16: %s %s below compute capability 8.9", b->name,
             forced ? "is treated, under BATON_NO_FP8, as a GPU" : "is");
    return false;
}

static bool load_model(engine *e, const options *flags, const safetensors *files, size_t *model_bytes,
                       error *err)
{
    e->fp8_kv = choose_fp8_kv(e->backend, flags);
    if (e->fp8_kv) { /* so that a retry prefers the KV type that began its reply */
        char *name = e->backend->numeric_class;
        snprintf(name + strlen(name), sizeof e->backend->numeric_class - strlen(name), " fp8 kv");
    }
    model_spec spec = {.config = &e->config, .files = files, .fp8_kv = e->fp8_kv};
    runner_size_model(&e->limits, &spec);
    if (!model_measure(&spec, model_bytes, err))
        return false;
    size_t free_bytes, total_bytes;
    e->backend->memory(e->backend, &free_bytes, &total_bytes);
    if (*model_bytes > free_bytes)
        return FAIL(err, "too little memory: the model needs %.1f GB, and %s has %.1f GB free",
                    gigabytes(*model_bytes), e->backend->name, gigabytes(free_bytes));
    e->model = model_open(e->backend, &spec, err);
    return e->model != NULL;
}

/* Workers that share a device start together, so each keeps to its share instead of taking what is free. */
static bool size_pool(engine *e, const options *flags, size_t model_bytes, error *err)
{
    backend *b = e->backend;
    size_t page_bytes = e->store.n_layers * e->store.layer_page_bytes, free_bytes, total_bytes;
    b->memory(b, &free_bytes, &total_bytes);
    if (flags->kv_tokens) {
        e->store.n_pages = CEIL_DIV(MIN(flags->kv_tokens, MAX_POOL_PAGES * PAGE_TOKENS), PAGE_TOKENS);
        return e->store.n_pages * page_bytes <= free_bytes ||
               FAIL(err, "too little memory: --kv-tokens %d needs %.1f GB, and %s has %.1f GB free",
                    flags->kv_tokens, gigabytes(e->store.n_pages * page_bytes), b->name,
                    gigabytes(free_bytes));
    }
    size_t share = (size_t)(flags->memory_share * (double)total_bytes),
           overhead = defaults_of(b)->overhead_bytes;
    size_t room = MIN(free_bytes, share - MIN(share, model_bytes));
    e->store.n_pages = (int)MIN((size_t)MAX_POOL_PAGES, (room - MIN(room, overhead)) / page_bytes);
    return e->store.n_pages > 0 || FAIL(err,
                                        "too little memory for KV: the model takes %.1f GB of this worker's "
                                        "%.1f GB (--memory-share %.2f) on %s, where %.1f GB are free",
                                        gigabytes(model_bytes + overhead), gigabytes(share),
                                        flags->memory_share, b->name, gigabytes(free_bytes));
}

static bool open_pool(engine *e, const options *flags, size_t model_bytes, error *err)
{
    e->store = model_page_shape(e->model);
    if (!size_pool(e, flags, model_bytes, err))
        return false;
    int pool_tokens = e->store.n_pages * PAGE_TOKENS;
    if (flags->max_context > pool_tokens)
        return FAIL(err, "--max-context %d is more than the KV pool's %d tokens", flags->max_context,
                    pool_tokens);
    e->limits.max_context = MIN(e->limits.max_context, pool_tokens);
    size_t bytes = e->store.layer_page_bytes * e->store.n_layers * e->store.n_pages;
    e->store.base = e->backend->alloc(e->backend, bytes);
    model_use_pages(e->model, &e->store);
    return e->store.base ||
           FAIL(err,
                "too little memory: %s has no %.1f GB for the KV pool; lower --kv-tokens or --memory-share",
                e->backend->name, gigabytes(bytes));
}

static bool open_checkpoint(engine *e, const options *flags, bool samples, safetensors **files, error *err)
{
    char *folder = hub_locate_parts(
        flags->model, flags->load_format == LOAD_RANDOM ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, err);
    bool ok = folder && model_config_load(folder, &e->config, err);
    if (ok && samples) {
        char *path = xformat("%s/tokenizer.json", folder);
        e->tokens = token_loader_start(path, e->config.vocab);
        free(path);
    }
    if (ok && flags->load_format == LOAD_SAFETENSORS) {
        *files = safetensors_open(folder, err);
        ok = *files != NULL;
    }
    if (*files)
        e->weights = safetensors_fingerprint(*files);
    free(folder);
    return ok;
}

bool engine_open(engine *e, const options *flags, bool samples, error *err)
{
    safetensors *files = NULL;
    size_t model_bytes;
    bool ok = open_checkpoint(e, flags, samples, &files, err) &&
              (e->backend = backend_open(flags->device, flags->threads, err)) &&
              choose_limits(e, flags, samples, files, err) && load_model(e, flags, files, &model_bytes, err);
    safetensors_close(files);
    ok = ok && open_pool(e, flags, model_bytes, err) &&
         (e->runner = runner_open(e->backend, e->model, &e->config, &e->limits, flags->graphs, err));
    bool expects_drafts = flags->draft_tokens > 0 || (flags->draft_tokens && e->config.n_draft_layers);
    if (ok && samples && expects_drafts && !e->limits.drafting)
        log_warn("the checkpoint has no MTP layer, so no drafts are made");
    return ok;
}

void engine_close(engine *e)
{
    token_loader_free(e->tokens);
    if (!e->backend)
        return;
    runner_close(e->runner);
    e->backend->release(e->backend, e->store.base);
    model_close(e->model);
    e->backend->close(e->backend);
}
