/* `baton up`: prepares the model, the ports and each child's arguments, and hands over to the supervisor. */
#include <inttypes.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/installation.h"
#include "base/log.h"
#include "base/net.h"
#include "base/random.h"
#include "deploy/baton/cli/commands.h"
#include "deploy/baton/cli/host.h"
#include "deploy/baton/cli/plan.h"
#include "deploy/baton/cli/pull.h"
#include "deploy/baton/cli/supervisor.h"
#include "model/families/draft_models.h"
#include "model/families/table.h"

enum { PROBE_TIMEOUT_MS = 1000, SECRET_SIZE = 33 };

/* HOST:PORT, for reaching what listens on `host` from this machine. */
static char *dial_address(const char *host, int port)
{
    host = strcmp(host, "0.0.0.0") == 0 ? "127.0.0.1" : strcmp(host, "::") == 0 ? "::1" : host;
    return net_join(host, port);
}

static bool can_tokenize(api_client *router, const char *input)
{
    char *text = xformat("{%s}", input);
    json_t *body = json_loads(text, 0, NULL);
    error refusal;
    json_t *reply = api_call(router, "/tokenize", body, &refusal);
    bool accepted = reply != NULL;
    json_decref(reply);
    json_decref(body);
    free(text);
    return accepted;
}

/* A model may lack a chat template, and one with random weights even a tokenizer. */
static void print_welcome(api_client *router)
{
    const char *input = "\"messages\": [{\"role\": \"user\", \"content\": \"Hello!\"}]";
    router->timeout_ms = API_TIMEOUT_MS;
    bool chats = can_tokenize(router, input);
    if (!chats)
        input = "\"prompt\": \"Hello\"";
    if (!chats && !can_tokenize(router, input))
        input = "\"prompt\": [1, 2, 3], \"return_token_ids\": true";
    printf("\nBaton is ready at %s. Try this%s:\n\n", router->url,
           router->api_key ? ", with your key in BATON_API_KEY" : "");
    printf(
        "  curl %s/v1/%scompletions%s -H 'Content-Type: application/json' -d '{%s, \"max_tokens\": 32}'\n\n",
        router->url, chats ? "chat/" : "",
        router->api_key ? " -H \"Authorization: Bearer $BATON_API_KEY\"" : "", input);
    fflush(stdout);
    router->timeout_ms = PROBE_TIMEOUT_MS;
}

static child make_child(program role, const options *o)
{
    child c = {.output_fd = -1, .shares_stdout = role == PROGRAM_ROUTER};
    c.name = role == PROGRAM_ROUTER    ? "baton-router"
             : role == PROGRAM_PREFILL ? "baton-prefill"
                                       : "baton-decode";
    vec_push(&c.argv, installation_path(c.name));
    options_to_arguments(o, role, &c.argv);
    vec_push(&c.argv, NULL);
    return c;
}

static const char *make_secret(char text[SECRET_SIZE])
{
    snprintf(text, SECRET_SIZE, "%016" PRIx64 "%016" PRIx64, random_id(), random_id());
    return text;
}

static bool run_cluster(const options *o, const machine *m, error *err)
{
    char *control = dial_address(o->control_host, o->control_port), *http = dial_address(o->host, o->port);
    char *url = xformat("%s://%s", o->tls_cert ? "https" : "http", http);
    /* The keys in a file are other people's, so this process asks its router with one of its own. */
    char own_key[SECRET_SIZE], own_token[SECRET_SIZE];
    const char *key = o->api_key || !o->api_key_file ? o->api_key : make_secret(own_key);
    if (key)
        setenv("BATON_API_KEY", key, 1);
    if (o->cluster_token)
        setenv("BATON_CLUSTER_TOKEN", o->cluster_token, 1);
    else if (!o->cluster_token_file && !o->insecure_cluster) /* Other users can reach loopback too. */
        setenv("BATON_CLUSTER_TOKEN", make_secret(own_token), 1);

    size_t n_children = 1 + (size_t)o->n_decode + (size_t)o->n_prefill;
    child *children = xcalloc(n_children, sizeof *children);
    children[0] = make_child(PROGRAM_ROUTER, o);
    for (size_t i = 1; i < n_children; i++) {
        worker_plan plan = plan_worker(o, m, (int)i - 1);
        options own = *o;
        own.router = control;
        own.control_port = -1;
        own.probe_port = 0;
        own.device = plan.device;
        own.tp = plan.tp;
        own.dp = plan.dp;
        own.tp_hosts = 1;
        own.threads = plan.threads;
        own.memory_share = plan.memory_share;
        own.shares_gpu = plan.shares_gpu && o->transport == TRANSPORT_NCCL;
        children[i] = make_child(plan.role, &own);
    }

    api_client router = {
        .url = url, .api_key = key, .direct = true, .any_certificate = true, .timeout_ms = PROBE_TIMEOUT_MS};
    bool ok = supervise(children, n_children, &router, print_welcome, err);
    api_close(&router);
    for (size_t i = 0; i < n_children; i++)
        child_free(&children[i]);
    free(children);
    free(url);
    free(http);
    free(control);
    return ok;
}

/* Two flags of other servers mean what they do only in view of the model. */
static bool fit_to_model(options *o, error *err)
{
    model_config config;
    if (!o->borrowed.quantization && !(o->is_serve && o->dp > 1))
        return true;
    if (!model_config_load(o->model, o->hf_overrides, &config, err))
        return false;
    if (o->borrowed.quantization && !quantisation_is_used(&config.quantisation))
        return FAIL(err, "--quantization: Baton does not quantise weights as it loads them; serve the "
                         "model's quantised checkpoint, or remove the flag");
    if (o->is_serve && o->dp > 1 && !config.moe.n_experts) {
        o->n_decode *= o->dp;
        o->dp = 1;
        log_info("the model has no experts to share, so data parallelism is --decode %d", o->n_decode);
    }
    return true;
}

/* Sets the options to a folder, which the caller frees. A misfit is refused before its weights are fetched.
 */
static bool pull_drafter(options *o, char **folder, error *err)
{
    if (!o->draft_model || !o->draft_tokens)
        return true;
    hub_source source = {.model = o->draft_model, .revision = o->draft_revision};
    model_config target, drafter;
    char *described = pull_if_missing(source, HUB_WITHOUT_WEIGHTS, err);
    bool ok = described && model_config_load(o->model, o->hf_overrides, &target, err) &&
              draft_model_config_load(described, &target, &drafter, err) &&
              (*folder = pull_if_missing(
                   source, o->load_format == LOAD_RANDOM ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, err));
    free(described);
    o->draft_model = *folder;
    o->draft_revision = NULL;
    return ok;
}

static bool run_model(options o, error *err)
{
    int gpu_count = plan_spreads(&o) ? host_begin_gpu_count() : -1;
    char *folder = pull_if_missing((hub_source){.model = o.model, .revision = o.revision},
                                   o.load_format == LOAD_RANDOM ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL, err);
    if (!folder)
        return false;
    /* Children get the folder, so that one restarted after a `baton pull` still loads the same commit. */
    if (!o.served_model_name && strcmp(folder, o.model) != 0)
        o.served_model_name = o.model;
    o.model = folder;
    hub_commit commit = hub_commit_of(folder);
    o.revision = o.revision ? commit.text : NULL;
    machine m = {.n_cores = cores_available(), .n_gpus = host_finish_gpu_count(gpu_count)};
    char *drafter = NULL;
    bool ok = fit_to_model(&o, err) && pull_drafter(&o, &drafter, err);
    int n_prefill = plan_prefill_workers(&o, &m);
    if (o.n_prefill < 0 && !n_prefill && o.split != SPLIT_NEVER && m.n_gpus)
        log_info(
            "starting unsplit, since a prefill worker would have to share a GPU; --prefill 1 splits anyway");
    o.n_prefill = n_prefill;
    ok = ok && run_cluster(&o, &m, err);
    free(drafter);
    free(folder);
    return ok;
}

/* Holds `*port`, or with 0 a free one, for the child that will listen on it. */
static int reserve_port(const char *host, int *port, error *err)
{
    net_address bound;
    int fd = net_bind(host, *port, &bound, err);
    if (fd >= 0)
        *port = net_port(&bound);
    return fd;
}

int up_command(int argc, char **argv, error *err)
{
    options o;
    options_result parsed = options_parse(PROGRAM_UP, argc, argv, &o, err);
    if (parsed != OPTIONS_RUN)
        return parsed == OPTIONS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    if (o.control_port < 0)
        o.control_port = 0;
    int http = reserve_port(o.host, &o.port, err);
    if (http < 0) {
        error_prefix(err, "--host and --port");
        return STATUS_FAILED;
    }
    int control = reserve_port(o.control_host, &o.control_port, err);
    if (control < 0)
        error_prefix(err, "--control-host and --control-port");
    bool ok = control >= 0 && run_model(o, err);
    if (control >= 0)
        close(control);
    close(http);
    return ok ? STATUS_OK : STATUS_FAILED;
}
