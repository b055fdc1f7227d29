#include "options/options.h"

#include <limits.h>

#include "base/macros.h"
#include "hub/hub.h"
#include "options/cluster_token.h"
#include "options/flags.h"
#include "options/other_servers.h"

enum {
    ROUTING = PROGRAM_UP | PROGRAM_ROUTER,
    WORKERS = PROGRAM_PREFILL | PROGRAM_DECODE,
    COMPUTING = PROGRAM_UP | WORKERS,
};
enum { DEFAULT_CONTROL_PORT = 8100, MAX_PORT = 65535, MAX_LOCAL_WORKERS = 64 };

_Static_assert((int)DRAFT_TOKENS_AUTO == (int)FLAG_AUTO, "--draft-tokens is stored as parsed");

static bool is_device(const char *text)
{
    if (strncmp(text, "cuda:", 5) != 0)
        return strcmp(text, "auto") == 0 || strcmp(text, "cpu") == 0 || strcmp(text, "cuda") == 0;
    size_t n_digits = strspn(text + 5, "0123456789");
    return n_digits >= 1 && n_digits <= 3 && !text[5 + n_digits];
}

#define AT(field) offsetof(options, field)

/* clang-format off */
static const flag FLAGS[] = {
    {"model", "DIR|OWNER/NAME", FLAG_TEXT, AT(model),
     .topic = "Model", .also = "model-path",
     .help = "A Hugging Face checkpoint: a folder, or a name on the hub"},
    {"revision", "REV", FLAG_TEXT, AT(revision), .is_valid = hub_is_revision,
     .help = "The hub's branch, tag or commit; by default, main"},
    {"load-format", "safetensors|random", FLAG_CHOICE, AT(load_format), "safetensors",
     .synonyms = "auto=safetensors fastsafetensors=safetensors instanttensor=safetensors dummy=random",
     .help = "random makes up the weights, for benchmarks"},
    {"hf-overrides", "JSON", FLAG_JSON, AT(hf_overrides), .also = "json-model-override-args",
     .help = "Settings that replace those of config.json; give every role the same"},
    {"prefill", "auto|N", FLAG_INT, AT(n_prefill), "auto", .max = MAX_LOCAL_WORKERS, .audiences = PROGRAM_UP,
     .topic = "Workers to start",
     .help = "Prefill workers or groups to start; auto is 1, or 0 where workers would have to share a GPU"},
    {"decode", "N", FLAG_INT, AT(n_decode), "1", .min = 1, .max = MAX_LOCAL_WORKERS, .audiences = PROGRAM_UP,
     .help = "Decode workers or groups to start"},

    {"host", "ADDRESS", FLAG_TEXT, AT(host), "127.0.0.1", .audiences = ROUTING,
     .topic = "API",
     .help = "Where to listen for HTTP"},
    {"port", "N", FLAG_INT, AT(port), "8000", .max = MAX_PORT, .audiences = ROUTING,
     .help = "The HTTP port; 0 takes a free one"},
    {"served-model-name", "A[,B...]", FLAG_TEXT, AT(served_model_name), .audiences = ROUTING,
     .is_list = true,
     .help = "Model names that requests may use; * accepts any"},
    {"chat-template", "FILE", FLAG_TEXT, AT(chat_template), .audiences = ROUTING,
     .help = "A Jinja template to use instead of the checkpoint's"},
    {"default-chat-template-kwargs", "JSON", FLAG_JSON, AT(template_defaults), .audiences = ROUTING,
     .help = "Template variables for requests that do not set them, such as {\"enable_thinking\": false}"},
    {"tool-format", "auto|none|NAME", FLAG_TEXT, AT(tool_format), "auto", .audiences = ROUTING,
     .also = "tool-call-parser",
     .synonyms = "hermes=qwen3 qwen=qwen3 qwen25=qwen3 qwen3_coder=qwen3.5 qwen3_xml=qwen3.5 glm45=glm glm47=glm "
                 "llama3_json=llama3 deepseek_v3=deepseek-v3 deepseekv3=deepseek-v3 deepseek_v31=deepseek-v3.1 "
                 "deepseekv31=deepseek-v3.1 deepseek_v32=deepseek-v3.2 deepseekv32=deepseek-v3.2 "
                 "deepseek_v4=deepseek-v4 deepseekv4=deepseek-v4 kimi_k2=kimi minimax_m2=minimax "
                 "minimax-m2=minimax openai=harmony gpt-oss=harmony",
     .help = "How the model writes tool calls, such as qwen3, glm, kimi, mistral or harmony"},
    {"allow-control-tokens", NULL, FLAG_ON_OFF, AT(allow_control_tokens), "off", .audiences = ROUTING,
     .help = "Let text in a chat's messages become the model's control tokens"},
    {"logprobs-mode", "raw_logprobs|processed_logprobs", FLAG_CHOICE, AT(logprobs_mode), "raw_logprobs", .audiences = ROUTING,
     .help = "Whether a reply's log-probabilities come before penalties, temperature and filters, or after them"},
    {"stream-keep-alive", "SECONDS", FLAG_INT, AT(stream_keep_alive_s), "15", .max = 3600, .audiences = ROUTING,
     .help = "How often a silent stream gets a comment; 0 sends none"},
    {"api-key", "KEY", FLAG_TEXT, AT(api_key), .audiences = ROUTING, .secret = true, .guards = true,
     .topic = "Access",
     .help = "Require this key; BATON_API_KEY keeps it out of process lists"},
    {"api-key-file", "FILE", FLAG_TEXT, AT(api_key_file), .audiences = ROUTING, .guards = true,
     .help = "Require one of these keys; each line is KEY [name=NAME] [salt=NAME] [max-requests=N] [priority=N] [operator]"},
    {"tls-cert", "FILE", FLAG_TEXT, AT(tls_cert), .audiences = ROUTING,
     .also = "ssl-certfile",
     .help = "Serve only HTTPS, with this PEM certificate and its chain"},
    {"tls-key", "FILE", FLAG_TEXT, AT(tls_key), .audiences = ROUTING,
     .also = "ssl-keyfile",
     .help = "The certificate's PEM private key"},
    {"cors-origins", "ORIGIN[,...]", FLAG_TEXT, AT(cors_origins), .audiences = ROUTING,
     .help = "Web origins whose pages may call the API; * allows any"},
    {"max-connections", "N", FLAG_INT, AT(max_connections), "16384", .min = 1, .max = 1 << 20, .audiences = ROUTING,
     .topic = "Limits on requests",
     .help = "Connections with a request at once; more get 503"},
    {"max-body-mib", "N", FLAG_INT, AT(max_body_mib), "32", .min = 1, .max = 1024, .audiences = ROUTING,
     .help = "The largest request body; larger ones get 413"},
    {"max-buffered-mib", "N", FLAG_INT, AT(max_buffered_mib), "2048", .min = 1, .max = 1 << 20, .audiences = ROUTING,
     .help = "The bodies and unsent replies of all open requests together; more get 503"},
    {"max-unread-mib", "N", FLAG_INT, AT(max_unread_mib), "256", .min = 1, .max = 1 << 20, .audiences = ROUTING,
     .help = "What clients have yet to read, together; past it the slowest are dropped"},
    {"max-requests", "N", FLAG_INT, AT(max_requests), "1024", .min = 1, .max = 1 << 20, .audiences = ROUTING,
     .help = "Requests admitted at once, each choice counting as one; more get 429"},
    {"max-images", "N", FLAG_INT, AT(max_images), "100", .max = MAX_IMAGES_FLAG, .audiences = ROUTING,
     .topic = "Images", .also = "language-model-only=0",
     .help = "The most images in a request"},
    {"max-image-tokens", "N", FLAG_INT, AT(max_image_tokens), .max = 1 << 20, .audiences = ROUTING,
     .help = "Scale larger images down to this many tokens; by default, the checkpoint's limit"},
    {"image-memory-mib", "N", FLAG_INT, AT(image_memory_mib), "2048", .min = 64, .max = 1 << 20, .audiences = ROUTING,
     .help = "The pixels and fetched files of all open requests together; more get 503"},
    {"image-hosts", "HOST[,...]", FLAG_TEXT, AT(image_hosts), .audiences = ROUTING,
     .help = "Fetch images' https URLs from these: HOST, HOST:PORT or *.DOMAIN; by default, from none"},
    {"image-timeout", "SECONDS", FLAG_INT, AT(image_timeout_s), "20", .min = 1, .max = 600, .audiences = ROUTING,
     .help = "How long fetching all of a request's images may take"},
    {"log-level", "info|warn|error", FLAG_CHOICE, AT(log_level), "info",
     .topic = "Logs and traces", .synonyms = "debug=info info=info warning=warn warn=warn error=error critical=error",
     .help = "The least important messages to write to standard error"},
    {"log-requests", NULL, FLAG_ON_OFF, AT(log_requests), "on", .audiences = ROUTING,
     .also = "enable-log-requests=on disable-log-requests=off no-enable-log-requests=off",
     .help = "Write a JSON line about each request to standard output"},
    {"otlp-traces-endpoint", "URL", FLAG_TEXT, AT(otlp_endpoint), .audiences = ROUTING,
     .help = "Send each request's spans to this OpenTelemetry collector, over OTLP/HTTP"},
    {"split", "auto|always|never", FLAG_CHOICE, AT(split), "auto", .audiences = ROUTING,
     .topic = "Placement",
     .help = "Whether prompts go to a prefill worker"},
    {"placement", "cost|round-robin|prefix", FLAG_CHOICE, AT(placement), "cost", .audiences = ROUTING,
     .help = "How workers are chosen; the last two are baselines"},

    {"control-host", "ADDRESS", FLAG_TEXT, AT(control_host), "127.0.0.1",
     .topic = "Between roles",
     .help = "Where to listen for control messages and KV; may be 0.0.0.0 or ::"},
    {"advertise-host", "HOST", FLAG_TEXT, AT(advertise_host),
     .help = "What other roles dial; by default the control host or, for a wildcard, the address that routes "
             "to the router"},
    {"control-port", "auto|N", FLAG_INT, AT(control_port), "auto", .max = MAX_PORT,
     .help = "The port for control messages: 8100 for a router, a free one for a worker and under baton up"},
    {"cluster-token", "TOKEN", FLAG_TEXT, AT(cluster_token), .secret = true,
     .help = "A secret of 16 or more characters that all roles share; BATON_CLUSTER_TOKEN keeps it out of "
             "process lists"},
    {"cluster-token-file", "FILE", FLAG_TEXT, AT(cluster_token_file),
     .help = "Read the cluster token from this file"},
    {"insecure-cluster", NULL, FLAG_ON_OFF, AT(insecure_cluster), "off",
     .help = "Allow a control host beyond loopback without a cluster token"},
    {"router", "HOST:PORT[,...]", FLAG_TEXT, AT(router), "127.0.0.1:8100", .audiences = WORKERS,
     .help = "The control addresses of the routers to serve; a name may stand for several, and may change"},
    {"probe-port", "N", FLAG_INT, AT(probe_port), .max = MAX_PORT, .audiences = WORKERS,
     .help = "Answer GET /health and /ready on this port of the control host"},
    {"step-timeout", "auto|SECONDS", FLAG_INT, AT(step_timeout_s), "auto", .min = 1, .max = 86400,
     .audiences = COMPUTING,
     .help = "A worker whose step takes longer counts as stuck; auto is far longer than any of its steps"},
    {"transport", "ucx|nccl", FLAG_CHOICE, AT(transport), "ucx", .audiences = COMPUTING,
     .help = "How KV travels between workers"},
    {"shares-gpu", NULL, FLAG_ON_OFF, AT(shares_gpu), "off", .audiences = WORKERS,
     .help = "Whether a worker that it exchanges KV with is on this GPU, which NCCL must be told"},

    {"device", "auto|cpu|cuda[:N]", FLAG_TEXT, AT(device), "auto", .is_valid = is_device, .audiences = COMPUTING,
     .topic = "Devices and parallelism",
     .help = "Where a worker computes"},
    {"threads", "N", FLAG_INT, AT(threads), .max = 1024, .audiences = COMPUTING,
     .help = "A worker's CPU threads; by default, from the number of cores"},
    {"tp", "N", FLAG_INT, AT(tp), "1", .min = 1, .max = MAX_RANKS, .audiences = COMPUTING,
     .also = "tensor-parallel-size tensor-parallel tp-size -tp",
     .help = "Ranks that share a worker's model, each a process on a GPU of its own"},
    {"prefill-tp", "N", FLAG_INT, AT(prefill_tp), .min = 1, .max = MAX_RANKS, .audiences = PROGRAM_UP,
     .help = "The ranks of prefill workers, if they differ from --tp"},
    {"dp", "N", FLAG_INT, AT(dp), "1", .min = 1, .max = MAX_RANKS, .audiences = COMPUTING,
     .also = "data-parallel-size dp-size -dp",
     .help = "Workers in a group, each with its own requests and --tp ranks, that hold every expert once"},
    {"prefill-dp", "N", FLAG_INT, AT(prefill_dp), .min = 1, .max = MAX_RANKS, .audiences = PROGRAM_UP,
     .help = "The workers in a prefill group, if they differ from --dp"},
    {"expert-copies", "auto|N", FLAG_INT, AT(expert_copies), "auto", .max = 8, .audiences = COMPUTING,
     .help = "Spare experts in each layer of each owner, for copies of hot ones; auto is 1 where memory is ample"},
    {"peer-memory", NULL, FLAG_ON_OFF, AT(peer_memory), "on", .audiences = COMPUTING,
     .help = "Whether a host's ranks write to each other's memory, instead of using NCCL or TCP"},
    {"tp-hosts", "N", FLAG_INT, AT(tp_hosts), "1", .min = 1, .max = MAX_RANKS, .audiences = WORKERS,
     .help = "Hosts that the --tp times --dp ranks are spread over evenly; start the same command on each"},
    {"tp-rank", "N", FLAG_INT, AT(tp_rank), "0", .max = MAX_RANKS - 1, .audiences = WORKERS,
     .help = "This process's rank; the first on each host starts the others there"},
    {"tp-leader", "HOST:PORT", FLAG_TEXT, AT(tp_leader), .audiences = WORKERS,
     .help = "Where rank 0 listens for the others; needed with several hosts"},
    {"vision-attention", "auto|cudnn|native", FLAG_CHOICE, AT(vision_attention), "auto", .audiences = COMPUTING,
     .help = "The image encoder's attention on a GPU; auto is native on Hopper, else cuDNN if installed"},
    {"memory-share", "auto|X", FLAG_REAL, AT(memory_share), "auto", .min = 0.001, .max = 1, .audiences = COMPUTING,
     .topic = "Memory and batching", .also = "gpu-memory-utilization mem-fraction-static",
     .help = "The part of a device's memory to fill: 0.9, or 0.5 for a CPU under baton up, which divides it "
             "among the device's workers"},
    {"kv-tokens", "N", FLAG_INT, AT(kv_tokens), .max = INT_MAX, .audiences = COMPUTING,
     .also = "max-total-tokens",
     .help = "Tokens in a worker's KV pool; by default, what memory allows"},
    {"kv-dtype", "auto|bf16|fp8", FLAG_CHOICE, AT(kv_dtype), "auto", .audiences = COMPUTING,
     .also = "kv-cache-dtype", .synonyms = "bfloat16=bf16 fp8_e4m3=fp8 fp8_ds_mla=fp8",
     .help = "The number format of KV rows; auto is bf16, but fp8 for DeepSeek V4 on a GPU that has it"},
    {"max-context", "N", FLAG_INT, AT(max_context), .max = 1 << 24, .audiences = COMPUTING,
     .also = "max-model-len context-length", .synonyms = "auto=0 -1=0",
     .help = "The longest sequence; by default, the lesser of the model's limit and the pool"},
    {"chunk-tokens", "N", FLAG_INT, AT(chunk_tokens), .max = 1 << 20, .audiences = COMPUTING,
     .also = "max-num-batched-tokens",
     .help = "Most prompt tokens in one step; for Qwen3.5, rounded up to a multiple of 64; the default suits the model and the device"},
    {"max-stall-ms", "auto|N", FLAG_INT, AT(max_stall_ms), "auto", .max = 60000, .audiences = COMPUTING,
     .help = "How long prompts may make a stream wait, and replays twice that: 25 on a GPU, 250 on a CPU; 0 for no limit"},
    {"max-batch", "N", FLAG_INT, AT(max_batch), .max = MAX_BATCH_FLAG, .audiences = COMPUTING,
     .help = "Most sequences in one step, as vLLM's --max-num-seqs; the default suits the device"},
    {"prefix-cache", NULL, FLAG_ON_OFF, AT(prefix_cache), "on", .audiences = COMPUTING,
     .also = "enable-prefix-caching=on no-enable-prefix-caching=off disable-radix-cache=off",
     .help = "Reuse the KV of earlier prompts"},
    {"host-cache-mib", "auto|N", FLAG_INT, AT(host_cache_mib), "auto", .max = 1 << 24, .audiences = COMPUTING,
     .help = "Host memory for each worker's KV that leaves the pool; auto is a part of what is available on a GPU, "
             "and none on a CPU"},
    {"disk-cache", "DIR", FLAG_TEXT, AT(disk_cache), .audiences = COMPUTING,
     .help = "Also keep prompts' KV in this folder, which outlives restarts and which workers may share"},
    {"disk-cache-mib", "auto|N", FLAG_INT, AT(disk_cache_mib), "auto", .min = 1, .max = INT_MAX,
     .audiences = COMPUTING,
     .help = "The size of that folder, for all who share it; auto is half of the free space"},
    {"graphs", NULL, FLAG_ON_OFF, AT(graphs), "on", .audiences = COMPUTING,
     .also = "enforce-eager=off no-enforce-eager=on disable-cuda-graph=off",
     .help = "Replay decode steps as CUDA graphs"},
    {"drafter", "auto|mtp|lookup|block", FLAG_CHOICE, AT(drafter), "auto", .audiences = COMPUTING,
     .help = "Who drafts for speculative decoding: the checkpoint's MTP layer, n-gram lookup, a block drafter, or whichever pays"},
    {"draft-model", "DIR|OWNER/NAME", FLAG_TEXT, AT(draft_model), .audiences = COMPUTING,
     .also = "speculative-draft-model-path speculative-draft-model",
     .help = "A DFlash or DSpark checkpoint that drafts for the model; give every worker the same"},
    {"draft-revision", "REV", FLAG_TEXT, AT(draft_revision), .is_valid = hub_is_revision, .audiences = COMPUTING,
     .also = "speculative-draft-model-revision",
     .help = "Its branch, tag or commit on the hub"},
    {"draft-tokens", "auto|K", FLAG_INT, AT(draft_tokens), "auto", .max = MAX_DRAFTS_FLAG, .audiences = COMPUTING,
     .also = "num-speculative-tokens",
     .help = "A reply's drafts in a step: up to 15, or 7 of an MTP layer; 0 turns drafts off"},
};
/* clang-format on */

static command command_of(program which)
{
    command c = {.flags = FLAGS,
                 .n_flags = COUNT_OF(FLAGS),
                 .audience = which,
                 .unlisted = OTHER_SERVERS_FLAGS,
                 .n_unlisted = N_OTHER_SERVERS_FLAGS};
    switch (which) {
    case PROGRAM_UP:
        c.name = "baton up";
        c.summary =
            "Runs a router and its workers on this machine until Ctrl-C, and restarts any that exits.\n"
            "A model from the hub is downloaded first; the default is " DEFAULT_MODEL ".\n";
        break;
    case PROGRAM_ROUTER:
        c.name = "baton-router";
        c.summary = "Serves the OpenAI API, and places each request on the workers that dial in.\n";
        break;
    case PROGRAM_PREFILL:
        c.name = "baton-prefill";
        c.summary = "Computes the KV cache of prompts, and sends it to decode workers.\n";
        break;
    case PROGRAM_DECODE:
        c.name = "baton-decode";
        c.summary = "Generates replies, from KV that a prefill worker sent or that it computed itself.\n";
        break;
    }
    return c;
}

static bool check_access(const options *o, error *err)
{
    if (!o->tls_cert != !o->tls_key)
        return FAIL(err, "--tls-cert and --tls-key go together; they may name the same file");
    return o->max_body_mib <= o->max_buffered_mib ||
           FAIL(err, "--max-buffered-mib must be at least --max-body-mib, which is %d", o->max_body_mib);
}

static bool check_drafter(const options *o, error *err)
{
    if (o->draft_revision && !o->draft_model)
        return FAIL(err, "--draft-revision needs --draft-model");
    return !o->draft_model || o->drafter == DRAFT_BY_ANY || o->drafter == DRAFT_BY_BLOCK ||
           FAIL(err, "--draft-model would go unused: --drafter must be auto or block");
}

static bool check_disk_cache(const options *o, error *err)
{
    if (o->disk_cache_mib > 0 && !o->disk_cache)
        return FAIL(err, "--disk-cache-mib needs --disk-cache");
    return !o->disk_cache || o->prefix_cache ||
           FAIL(err, "--disk-cache would go unused with --prefix-cache off");
}

static command serve_command(void)
{
    command c = command_of(PROGRAM_UP);
    c.name = "baton serve";
    c.summary =
        "`baton up` for the launch scripts of vLLM and SGLang. It takes only the GPUs that --tp and --dp\n"
        "name, so it starts no prefill worker unless asked. MODEL is a folder or a name on the hub.\n";
    c.operand = "MODEL";
    c.operand_offset = AT(model_operand);
    return c;
}

/* A script that sets vLLM's variable must not start a server without a key. */
static void settle_serve(options *o)
{
    const char *key = getenv("VLLM_API_KEY");
    if (!o->api_key && key && *key)
        o->api_key = key;
    if (o->model_operand)
        o->model = o->model_operand;
    if (o->n_prefill < 0 && o->split != SPLIT_ALWAYS && !o->prefill_tp && !o->prefill_dp)
        o->n_prefill = 0;
}

static flags_result read_command_line(program which, int argc, char **argv, options *o, error *err)
{
    buf notes = {0};
    command c = o->is_serve ? serve_command() : command_of(which);
    c.notes = &notes;
    flags_result result = flags_parse(&c, argc, argv, o, err);
    if (result == FLAGS_RUN && !other_servers_translate(o, &notes, err))
        result = FLAGS_INVALID;
    log_set_level(o->log_level);
    /* Further ranks get the same command line. */
    for (char *rest = notes.data, *line;
         result == FLAGS_RUN && !o->tp_rank && rest && (line = strtok_r(rest, "\n", &rest));)
        log_info("%s", line);
    buf_free(&notes);
    return result;
}

options_result options_parse(program which, int argc, char **argv, options *out, error *err)
{
    bool is_serve = which == PROGRAM_UP && strcmp(argv[0], "serve") == 0;
    *out = (options){.model = which == PROGRAM_UP && !is_serve ? DEFAULT_MODEL : NULL, .is_serve = is_serve};
    flags_result result = read_command_line(which, argc, argv, out, err);
    if (result != FLAGS_RUN)
        return result == FLAGS_ANSWERED ? OPTIONS_ANSWERED : OPTIONS_INVALID;
    if (is_serve)
        settle_serve(out);
    if (!out->model) {
        error_set(err, "%s is required: a folder or OWNER/NAME", is_serve ? "MODEL" : "--model");
        return OPTIONS_INVALID;
    }
    if ((which & ROUTING) && !check_access(out, err))
        return OPTIONS_INVALID;
    if (!check_drafter(out, err) || !check_disk_cache(out, err) || !cluster_token_apply(out, err))
        return OPTIONS_INVALID;
    if (which != PROGRAM_UP && out->control_port < 0)
        out->control_port = which == PROGRAM_ROUTER ? DEFAULT_CONTROL_PORT : 0;
    if (which != PROGRAM_UP && out->memory_share < 0)
        out->memory_share = DEFAULT_MEMORY_SHARE;
    return OPTIONS_RUN;
}

void options_to_arguments(const options *o, program role, argument_vec *out)
{
    command c = command_of(role);
    options inherited = {0};
    error ignored; /* A variable that the role refuses is the role's to report. */
    flags_parse(&c, 0, NULL, &inherited, &ignored);
    for (const flag *f = FLAGS; f < FLAGS + COUNT_OF(FLAGS); f++) {
        if (f->secret || !flag_is_shown(f, role))
            continue;
        char *wanted = flag_format(f, o), *without = flag_format(f, &inherited);
        if (wanted && (!without || strcmp(wanted, without) != 0))
            vec_push(out, wanted);
        else
            free(wanted);
        free(without);
    }
}
