#include "worker/engine_setup.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/macros.h"
#include "hub/hub.h"
#include "worker/sizing.h"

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

static bool load_model(engine *e, const options *flags, bool samples, const safetensors *files, sizing *plan,
                       error *err)
{
    e->fp8_kv = choose_fp8_kv(e->backend, flags);
    if (e->fp8_kv) { /* so that a retry prefers the KV type that began its reply */
        char *name = e->backend->numeric_class;
        snprintf(name + strlen(name), sizeof e->backend->numeric_class - strlen(name), " fp8 kv");
    }
    if (!sizing_plan(&(sizing_case){&e->config, files, e->backend->is_gpu, samples, e->fp8_kv}, flags, plan,
                     err))
        return false;
    e->limits = plan->limits;
    size_t free_bytes, total_bytes;
    e->backend->memory(e->backend, &free_bytes, &total_bytes);
    if (plan->model.bytes > free_bytes)
        return FAIL(err, "too little memory: the model needs %.1f GB, and %s has %.1f GB free",
                    gigabytes(plan->model.bytes), e->backend->name, gigabytes(free_bytes));
    e->model = model_open(e->backend, &plan->spec, err);
    return e->model != NULL;
}

/* Workers that share a device start together, so each keeps to its share instead of taking what is free. */
static bool size_pool(engine *e, const options *flags, const sizing *plan, error *err)
{
    backend *b = e->backend;
    size_t page_bytes = sizing_page_bytes(plan), free_bytes, total_bytes;
    b->memory(b, &free_bytes, &total_bytes);
    if (flags->kv_tokens) {
        e->store.n_pages = CEIL_DIV(MIN(flags->kv_tokens, MAX_POOL_PAGES * PAGE_TOKENS), PAGE_TOKENS);
        return e->store.n_pages * page_bytes <= free_bytes ||
               FAIL(err, "too little memory: --kv-tokens %d needs %.1f GB, and %s has %.1f GB free",
                    flags->kv_tokens, gigabytes(e->store.n_pages * page_bytes), b->name,
                    gigabytes(free_bytes));
    }
    size_t share = (size_t)(flags->memory_share * (double)total_bytes);
    e->store.n_pages = sizing_pool_pages(plan, share, free_bytes);
    return e->store.n_pages > 0 || FAIL(err,
                                        "too little memory for KV: the model takes %.1f GB of this worker's "
                                        "%.1f GB (--memory-share %.2f) on %s, where %.1f GB are free",
                                        gigabytes(plan->model.bytes + plan->overhead_bytes), gigabytes(share),
                                        flags->memory_share, b->name, gigabytes(free_bytes));
}

static bool open_pool(engine *e, const options *flags, const sizing *plan, error *err)
{
    e->store = plan->model.pages;
    if (!size_pool(e, flags, plan, err))
        return false;
    int pool_tokens = e->store.n_pages * PAGE_TOKENS;
    if (flags->max_context > pool_tokens)
        return FAIL(err, "--max-context %d is more than the KV pool's %d tokens", flags->max_context,
                    pool_tokens);
    e->limits.max_context = MIN(e->limits.max_context, pool_tokens);
    size_t bytes = sizing_page_bytes(plan) * e->store.n_pages;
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
    sizing plan;
    bool ok = open_checkpoint(e, flags, samples, &files, err) &&
              (e->backend = backend_open(flags->device, flags->threads, err)) &&
              load_model(e, flags, samples, files, &plan, err);
    safetensors_close(files);
    ok = ok && open_pool(e, flags, &plan, err) &&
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
