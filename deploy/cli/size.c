/* `baton size`: what a model takes of a GPU, and how much KV is left, from its config alone. */
#include <jansson.h>

#include "base/macros.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/pull.h"
#include "deploy/client/terminal.h"
#include "options/flags.h"
#include "worker/sizing.h"

typedef struct {
    options worker;
    double gpu_gib;
    bool json;
} size_flags;

#define AT(field) offsetof(size_flags, field)

/* clang-format off */
static const flag FLAGS[] = {
    {"model", "DIR|OWNER/NAME", FLAG_TEXT, AT(worker.model), DEFAULT_MODEL,
     .help = "A folder with a config.json, or a name on the hub; no weights are fetched"},
    {"gpu-gib", "X", FLAG_REAL, AT(gpu_gib), "80", .min = 1, .max = 1e5, .help = "One GPU's memory, in GiB"},
    {"memory-share", "auto|X", FLAG_REAL, AT(worker.memory_share), "auto", .min = 0.001, .max = 1,
     .help = "The part of it that a worker fills; auto is 0.9"},
    {"kv-dtype", "auto|bf16|fp8", FLAG_CHOICE, AT(worker.kv_dtype), "auto", .help = "As for a worker"},
    {"draft-tokens", "auto|K", FLAG_INT, AT(worker.draft_tokens), "auto", .max = 4, .help = "As for a worker"},
    {"max-context", "N", FLAG_INT, AT(worker.max_context), .max = 1 << 24, .help = "As for a worker"},
    {"chunk-tokens", "N", FLAG_INT, AT(worker.chunk_tokens), .max = 1 << 20, .help = "As for a worker"},
    {"max-batch", "N", FLAG_INT, AT(worker.max_batch), .max = 4096, .help = "As for a worker"},
    {"json", NULL, FLAG_SWITCH, AT(json), .help = "Print the figures as JSON"},
};
/* clang-format on */

static const command SIZE = {
    .name = "baton size",
    .summary = "Says how much of a GPU a decode worker needs for a model, and how much KV is left.\n",
    .flags = FLAGS,
    .n_flags = COUNT_OF(FLAGS),
};

typedef struct {
    size_t model_bytes, token_bytes;
    int n_gpus, kv_tokens; /* no KV unless one GPU is enough */
} estimate;

static bool make_estimate(const size_flags *f, const model_config *config, estimate *out, error *err)
{
    sizing plan;
    sizing_case worker = {config, .on_gpu = true, .samples = true,
                          .fp8_kv = f->worker.kv_dtype == KV_DTYPE_FP8};
    if (!sizing_plan(&worker, &f->worker, &plan, err))
        return false;
    double share = f->worker.memory_share < 0 ? DEFAULT_MEMORY_SHARE : f->worker.memory_share;
    size_t share_bytes = (size_t)(share * f->gpu_gib * (1 << 30));
    size_t set_aside = plan.overhead_bytes + sizing_page_bytes(&plan);
    if (share_bytes <= set_aside)
        return FAIL(err, "a worker's %.1f GB (--gpu-gib times --memory-share) leave no room for any model",
                    gigabytes(share_bytes));
    *out =
        (estimate){.model_bytes = plan.model.bytes,
                   .token_bytes = sizing_page_bytes(&plan) / PAGE_TOKENS,
                   .n_gpus = (int)MIN(CEIL_DIV(plan.model.bytes, share_bytes - set_aside), (size_t)INT32_MAX),
                   .kv_tokens = sizing_pool_pages(&plan, share_bytes, SIZE_MAX) * PAGE_TOKENS};
    return true;
}

static void print_json(const estimate *e)
{
    json_t *object =
        json_pack("{s:I, s:I, s:i, s:i}", "model_bytes", (json_int_t)e->model_bytes, "kv_bytes_per_token",
                  (json_int_t)e->token_bytes, "gpus", e->n_gpus, "kv_tokens", e->kv_tokens);
    json_dumpf(object, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(object);
}

static void print_table(const size_flags *f, const model_config *config, const estimate *e)
{
    char description[128];
    model_config_describe(config, description, sizeof description);
    printf("Model                   %s\n", description);
    printf("Weights and workspace   %.1f GB\n", gigabytes(e->model_bytes));
    printf("KV                      %.1f kB a token\n", (double)e->token_bytes / 1e3);
    if (e->n_gpus == 1)
        printf("\nOne GPU of %g GiB holds it, with KV for %d tokens.\n", f->gpu_gib, e->kv_tokens);
    else
        printf("\nIt needs the memory of at least %d GPUs of %g GiB, and a worker can use only one.\n",
               e->n_gpus, f->gpu_gib);
}

int size_command(int argc, char **argv, error *err)
{
    size_flags f = {0};
    flags_result parsed = flags_parse(&SIZE, argc, argv, &f, err);
    if (parsed != FLAGS_RUN)
        return parsed == FLAGS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    model_config config;
    estimate e;
    char *folder = pull_if_missing(f.worker.model, HUB_WITHOUT_WEIGHTS, err);
    bool ok = folder && model_config_load(folder, &config, err) && make_estimate(&f, &config, &e, err);
    free(folder);
    if (ok && f.json)
        print_json(&e);
    else if (ok)
        print_table(&f, &config, &e);
    return ok && terminal_flush(err) ? STATUS_OK : STATUS_FAILED;
}
