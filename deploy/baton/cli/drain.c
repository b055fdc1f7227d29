/* `baton drain`: asks a router to drain one of its workers. */
#include "base/alloc.h"
#include "base/macros.h"
#include "deploy/baton/cli/commands.h"
#include "deploy/baton/client/api.h"

typedef struct {
    api_client api;
    const char *worker;
} drain_settings;

static const flag FLAGS[] = {API_FLAGS(offsetof(drain_settings, api))};

static const command DRAIN = {
    .name = "baton drain",
    .summary = "Has a worker hand over or finish its requests and exit, as SIGTERM does. It needs an "
               "operator's key.\n"
               "WORKER is an id from `baton status`.\n",
    .flags = FLAGS,
    .n_flags = COUNT_OF(FLAGS),
    .operand = "WORKER",
    .operand_offset = offsetof(drain_settings, worker),
};

int drain_command(int argc, char **argv, error *err)
{
    drain_settings s = {.api.timeout_ms = API_TIMEOUT_MS};
    flags_result parsed = flags_parse(&DRAIN, argc, argv, &s, err);
    if (parsed != FLAGS_RUN)
        return parsed == FLAGS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    if (!s.worker || s.worker[strspn(s.worker, "0123456789abcdef")]) {
        error_set(err, "name a worker by its id, which `baton status` lists");
        return STATUS_USAGE;
    }
    char *path = xformat("/cluster/drain/%s", s.worker);
    json_t *nothing = json_object(), *reply = api_call(&s.api, path, nothing, err);
    int status = reply ? STATUS_OK : STATUS_FAILED;
    if (reply)
        printf("Worker %s is draining, and exits once it holds nothing.\n", s.worker);
    json_decref(reply);
    json_decref(nothing);
    free(path);
    api_close(&s.api);
    return status;
}
