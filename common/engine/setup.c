#include "engine/setup.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buf.h"
#include "base/log.h"
#include "base/macros.h"
#include "engine/sizing.h"
#include "model/families/draft_models.h"
#include "model/families/table.h"

/* --kv-tokens is room for tokens, however many sequences they are in. A model with state gets room for so
 * many of those on top. */
enum { SPARE_STATES = 4 };

static bool choose_fp8_kv(const engine *e, const options *flags)
{
    const backend *b = e->backend;
    const char *setting = getenv("BATON_NO_FP8");
    bool forced = setting && *setting && strcmp(setting, "0") != 0;
    if (!forced && !b->lacks_fp8)
        return sizing_wants_fp8(&e->config, flags, b->is_gpu);
    if (flags->kv_dtype == KV_DTYPE_FP8)
        log_warn("--kv-dtype fp8 falls back to bf16: %s %s below compute capability 8.9", b->name,
                 forced ? "is treated, under BATON_NO_FP8, as a GPU" : "is");
    return false;
}

/* With whatever else changes bits, so that a retry prefers a worker like the one that began its reply. */
static void extend_numeric_class(const engine *e)
{
    buf name = {0};
    buf_format(&name, "weights %s %s%s", e->weights.text, e->backend->numeric_class,
               e->fp8_kv ? " fp8 kv" : "");
    if (e->ranks)
        buf_format(&name, " tp %d", ranks_count(e->ranks));
    if (e->tower)
        buf_format(&name, " vision %s", tower_attention(e->tower));
    snprintf(e->backend->numeric_class, sizeof e->backend->numeric_class, "%s", name.data);
    buf_free(&name);
}

/* Ranks on other hosts have their own flags, files and GPUs. */
static bool check_ranks_agree(const engine *e, const options *flags, const sizing *plan, error *err)
{
    const step_limits *l = &e->limits;
    char *own = xformat("weights %s, context %d, chunks %d, batch %d, drafts %d to %d, %s KV, graphs %s, "
                        "hosts %d, peer memory %s, expert copies %d, %s",
                        e->weights.text, l->max_context, l->max_prompt_tokens, l->max_groups, l->min_drafts,
                        e->drafter ? l->max_drafts : -1, e->fp8_kv ? "fp8" : "bf16",
                        flags->graphs ? "on" : "off", flags->tp_hosts, flags->peer_memory ? "on" : "off",
                        plan->spec.n_spare_experts, e->backend->numeric_class);
    bool ok = ranks_agree(e->all, "settings", own, err);
    free(own);
    return ok;
}

static void disconnect(engine *e)
{
    collectives_close(e->among_ranks);
    collectives_close(e->among_owners);
    e->among_ranks = e->among_owners = NULL;
}

/* Those of one kind. It goes on to the owners' after a failure too, since their peers may not know of it. */
static bool open_collectives(engine *e, const options *flags, const sizing *plan, bool is_mapped, error *err)
{
    bool ok = true;
    if (e->ranks && plan->ranks.is_mapped == is_mapped)
        ok = (e->among_ranks =
                  collectives_open(e->ranks, e->backend, &plan->ranks, flags->shares_gpu, err)) != NULL;
    if (e->owners && plan->owners.is_mapped == is_mapped && (ok || is_mapped))
        ok &= (e->among_owners =
                   collectives_open(e->owners, e->backend, &plan->owners, flags->shares_gpu, err)) != NULL;
    return ok;
}

/* Where a host's devices cannot map each other's memory, it plans anew for messages. */
static bool plan_and_connect(engine *e, const options *flags, const sizing_case *worker, sizing *plan,
                             error *err)
{
    for (options tried = *flags;; tried.peer_memory = false) {
        if (!sizing_plan(worker, &tried, plan, err))
            return false;
        e->limits = plan->limits;
        if (!check_ranks_agree(e, &tried, plan, err))
            return false;
        bool is_mapped = open_collectives(e, flags, plan, true, err);
        if (!ranks_any(e->all, !is_mapped))
            return open_collectives(e, flags, plan, false, err);
        if (!is_mapped && !ranks_own(e->ranks))
            log_warn("ranks will exchange messages, which is slower: %s", err->message);
        disconnect(e);
    }
}

static bool load_model(engine *e, const options *flags, bool samples, const safetensors *files,
                       const draft_model *draft, sizing *plan, error *err)
{
    backend *b = e->backend;
    e->fp8_kv = choose_fp8_kv(e, flags);
    size_t free_bytes, total_bytes;
    b->memory(b, &free_bytes, &total_bytes);
    size_t share_bytes = MIN(free_bytes, (size_t)(flags->memory_share * (double)total_bytes));
    sizing_case worker = {.config = &e->config,
                          .files = files,
                          .draft_model = draft->config.block.size ? draft : NULL,
                          .on_gpu = b->is_gpu,
                          .samples = samples,
                          .fp8_kv = e->fp8_kv,
                          .share_bytes = ranks_least(e->all, share_bytes)};
    if (!plan_and_connect(e, flags, &worker, plan, err))
        return false;
    e->drafter = plan->spec.drafter.type ? plan->spec.drafter.type->name : NULL;
    b->memory(b, &free_bytes, &total_bytes);
    if (plan->model.bytes + plan->tower_bytes > free_bytes)
        return FAIL(err, "too little memory: the model needs %.1f GB, and %s has %.1f GB free",
                    gigabytes(plan->model.bytes + plan->tower_bytes), b->name, gigabytes(free_bytes));
    expert_homes homes = model_expert_homes(&plan->spec);
    if (e->owners)
        e->exchange = exchange_open(e->among_owners, &homes, e->config.moe.n_experts);
    plan->spec.ranks = e->among_ranks;
    plan->spec.exchange = e->exchange;
    e->model = model_open(b, &plan->spec, err);
    if (!e->model || (plan->tower.config && !(e->tower = tower_open(b, &plan->tower, err))))
        return false;
    extend_numeric_class(e);
    if (e->ranks)
        snprintf(b->name + strlen(b->name), sizeof b->name - strlen(b->name), ", of %d ranks",
                 ranks_count(e->ranks));
    return true;
}

/* Workers that share a device start together, so each keeps to its share instead of taking what is free. */
static bool size_pool(engine *e, const options *flags, const sizing *plan, error *err)
{
    backend *b = e->backend;
    size_t page_bytes = sizing_page_bytes(plan), free_bytes, total_bytes;
    b->memory(b, &free_bytes, &total_bytes);
    if (flags->kv_tokens) {
        e->store.n_pages =
            MIN((int64_t)CEIL_DIV(flags->kv_tokens, (int64_t)PAGE_TOKENS) * (1 + e->limits.sliding.n_parts),
                MAX_POOL_PAGES) +
            SPARE_STATES * e->limits.n_state_pages;
        return e->store.n_pages * page_bytes <= free_bytes ||
               FAIL(err, "too little memory: --kv-tokens %d needs %.1f GB, and %s has %.1f GB free",
                    flags->kv_tokens, gigabytes(e->store.n_pages * page_bytes), b->name,
                    gigabytes(free_bytes));
    }
    size_t share = (size_t)(flags->memory_share * (double)total_bytes);
    e->store.n_pages = sizing_pool_pages(plan, share, free_bytes);
    return e->store.n_pages > e->limits.n_state_pages + e->limits.sliding.n_parts ||
           FAIL(err,
                "too little memory for KV: the model takes %.1f GB of this worker's "
                "%.1f GB (--memory-share %.2f) on %s, where %.1f GB are free",
                gigabytes(sizing_fixed_bytes(plan) + plan->nccl_bytes + plan->overhead_bytes),
                gigabytes(share), flags->memory_share, b->name, gigabytes(free_bytes));
}

static bool open_pool(engine *e, const options *flags, const sizing *plan, error *err)
{
    e->store = cache_plan_store(&plan->model.cache);
    if (!size_pool(e, flags, plan, err))
        return false;
    e->store.n_pages = (int)ranks_least(e->ranks, e->store.n_pages);
    int pool_tokens = sliding_tokens_in(e->limits.sliding, e->store.n_pages - e->limits.n_state_pages);
    if (flags->max_context > pool_tokens)
        return FAIL(err, "--max-context %d is more than the KV pool's %d tokens", flags->max_context,
                    pool_tokens);
    e->limits.max_context = MIN(e->limits.max_context, pool_tokens);
    size_t bytes = sizing_page_bytes(plan) * e->store.n_pages;
    e->store.base = e->backend->alloc(e->backend, bytes);
    e->split = plan->model.cache.split;
    e->layers = plan->model.cache.layers;
    e->state = plan->model.cache.state;
    e->state.n_pages = e->limits.n_state_pages;
    model_use_pages(e->model, &e->store);
    return e->store.base ||
           FAIL(err,
                "too little memory: %s has no %.1f GB for the KV pool; lower --kv-tokens or --memory-share",
                e->backend->name, gigabytes(bytes));
}

static bool open_checkpoint(engine *e, const options *flags, bool samples, safetensors **files, error *err)
{
    char *folder =
        hub_locate_parts((hub_source){.model = flags->model, .revision = flags->revision},
                         flags->load_format == LOAD_RANDOM ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, err);
    bool ok = folder && model_config_load(folder, flags->hf_overrides, &e->config, err);
    if (ok && samples && !flags->tp_rank) {
        char *path = tokenizer_path(folder);
        e->tokens = token_loader_start(path, e->config.vocab);
        free(path);
    }
    if (ok && flags->load_format == LOAD_SAFETENSORS) {
        *files = safetensors_open(folder, err);
        ok = *files != NULL;
    }
    if (ok) {
        e->commit = hub_commit_of(folder);
        ok = fingerprint_weights(folder, flags->hf_overrides, *files, &e->weights, err);
    }
    free(folder);
    return ok;
}

static bool open_draft_model(engine *e, const options *flags, draft_model *draft, error *err)
{
    if (!flags->draft_model || !flags->draft_tokens)
        return true;
    bool is_random = flags->load_format == LOAD_RANDOM;
    char *folder =
        hub_locate_parts((hub_source){.model = flags->draft_model, .revision = flags->draft_revision},
                         is_random ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, err);
    bool ok = folder && draft_model_config_load(folder, &e->config, &draft->config, err) &&
              (is_random || (draft->files = safetensors_open(folder, err))) &&
              fingerprint_weights(folder, NULL, draft->files, &e->draft_weights, err);
    if (!ok)
        error_prefix(err, "--draft-model");
    free(folder);
    return ok;
}

bool engine_open(engine *e, const options *flags, bool samples, error *err)
{
    safetensors *files = NULL;
    draft_model draft = {0};
    sizing plan;
    e->ranks = ranks_select(e->all, 1, flags->tp);
    e->owners = e->loops_back ? ranks_open_looped(flags->dp) : ranks_select(e->all, flags->tp, flags->dp);
    bool ok = open_checkpoint(e, flags, samples, &files, err) && open_draft_model(e, flags, &draft, err) &&
              (e->backend = backend_open(flags->device, flags->threads, err)) &&
              load_model(e, flags, samples, files, &draft, &plan, err);
    safetensors_close(files);
    safetensors_close(draft.files);
    ok = ok && open_pool(e, flags, &plan, err) &&
         (e->runner = runner_open(&(runner_parts){.backend = e->backend,
                                                  .config = &e->config,
                                                  .model = e->model,
                                                  .ranks = e->ranks,
                                                  .exchange = e->exchange,
                                                  .tower = e->tower},
                                  &e->limits, flags->graphs, err)) &&
         (e->courier = courier_open(e->ranks, err));
    if (!ok)
        return false;
    ranks_meet(e->all);
    bool expects_drafts =
        flags->draft_tokens && flags->drafter != DRAFT_BY_LOOKUP &&
        (flags->draft_tokens > 0 || flags->drafter == DRAFT_BY_MTP || e->config.n_draft_layers);
    if (samples && !ranks_own(e->all) && expects_drafts && !e->drafter)
        log_warn("the checkpoint %s, so %s",
                 e->config.block.size && flags->drafter != DRAFT_BY_MTP
                     ? "lacks the drafter that its config describes"
                     : "has no MTP layer",
                 flags->drafter == DRAFT_BY_MTP ? "no drafts are made" : "only lookup drafts");
    return true;
}

void engine_close(engine *e)
{
    token_loader_free(e->tokens);
    if (!e->backend)
        return;
    if (e->ranks && !ranks_own(e->ranks))
        runner_dismiss(e->runner);
    courier_close(e->courier);
    runner_close(e->runner);
    exchange_close(e->exchange);
    ranks_begin_parting(e->all);
    disconnect(e);
    ranks_close(e->loops_back ? e->owners : e->all);
    e->backend->release(e->backend, e->store.base);
    tower_close(e->tower);
    model_close(e->model);
    e->backend->close(e->backend);
}
