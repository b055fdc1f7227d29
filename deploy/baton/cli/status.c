/* `baton status`: the router's /cluster, as a table or as it came. */
#include <string.h>

#include "base/macros.h"
#include "deploy/baton/cli/commands.h"
#include "deploy/baton/client/api.h"
#include "deploy/baton/client/terminal.h"

typedef struct {
    api_client api;
    bool json;
} status_settings;

typedef struct {
    const char *title;
    const char *field, *member; /* of a worker, and of that field if it is an object */
    const char *per;            /* a field of microseconds, which makes the cell a rate */
    bool is_tier;
} column;

static const flag FLAGS[] = {
    API_FLAGS(offsetof(status_settings, api)),
    {"json", NULL, FLAG_SWITCH, offsetof(status_settings, json), .help = "Print every field, as JSON"},
};

static const command STATUS = {
    .name = "baton status",
    .summary = "Lists a cluster's workers, with their requests and their pages of KV cache.\n",
    .flags = FLAGS,
    .n_flags = COUNT_OF(FLAGS),
};

static const column COLUMNS[] = {
    {"WORKER", .field = "id"},
    {"ROLE", .field = "role"},
    {"STATE", .field = "state"},
    {"PID", .field = "pid"},
    {"REQUESTS", .field = "requests"},
    {"PAGES", .field = "pages", .member = "total"},
    {"HELD", .field = "pages", .member = "held"},
    {"CACHED", .field = "pages", .member = "cached"},
    {"FREE", .field = "pages", .member = "free"},
    {"MEMORY", .field = "host_cache", .is_tier = true},
    {"DISK", .field = "disk_cache", .is_tier = true},
    {"GB/S", .field = "transferred_bytes", .per = "transfer_us"},
    {"HOST", .field = "host"},
    {"DEVICE", .field = "device"},
    {"TRANSPORT", .field = "transport"},
};

static void format_rate(buf *cell, const json_t *bytes, const json_t *us)
{
    if (json_number_value(us) > 0)
        buf_format(cell, "%.2f", json_number_value(bytes) / json_number_value(us) / 1e3);
    else
        buf_append_text(cell, "-");
}

static void format_tier(buf *cell, const json_t *tier)
{
    json_int_t total = json_integer_value(json_object_get(tier, "total"));
    if (json_is_true(json_object_get(tier, "hung")))
        buf_append_text(cell, "hung");
    else if (total)
        buf_format(cell, "%" JSON_INTEGER_FORMAT "/%" JSON_INTEGER_FORMAT,
                   json_integer_value(json_object_get(tier, "used")), total);
    else
        buf_append_text(cell, "-");
}

/* Row 0 holds the titles. */
static void format_cell(buf *cell, const json_t *workers, size_t row, const column *c)
{
    buf_truncate(cell, 0);
    if (row == 0) {
        buf_append_text(cell, c->title);
        return;
    }
    const json_t *value = json_object_get(json_array_get(workers, row - 1), c->field);
    if (c->member)
        value = json_object_get(value, c->member);
    if (c->is_tier)
        format_tier(cell, value);
    else if (c->per)
        format_rate(cell, value, json_object_get(json_array_get(workers, row - 1), c->per));
    else if (json_is_string(value))
        terminal_escape(cell, json_string_value(value), json_string_length(value), TEXT_ONE_LINE);
    else if (json_is_integer(value))
        buf_format(cell, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else
        buf_append_text(cell, "-");
}

static void print_refusals(const json_t *workers)
{
    static const column id = {.field = "id"}, reason = {.field = "reason"};
    buf who = {0}, why = {0};
    for (size_t row = 1; row <= json_array_size(workers); row++) {
        format_cell(&who, workers, row, &id);
        format_cell(&why, workers, row, &reason);
        if (strcmp(buf_text(&why), "-") != 0)
            printf("\n%s is not used: %s\n", buf_text(&who), buf_text(&why));
    }
    buf_free(&why);
    buf_free(&who);
}

static void print_broken_pairs(const json_t *workers)
{
    static const column id = {.field = "id"}, reason = {.field = "reason"};
    buf to = {0}, from = {0}, why = {0};
    for (size_t row = 1; row <= json_array_size(workers); row++) {
        const json_t *senders = json_object_get(json_array_get(workers, row - 1), "unreachable_from");
        format_cell(&to, workers, row, &id);
        for (size_t sender = 1; sender <= json_array_size(senders); sender++) {
            format_cell(&from, senders, sender, &id);
            format_cell(&why, senders, sender, &reason);
            printf("\n%s cannot send KV to %s: %s\n", buf_text(&from), buf_text(&to), buf_text(&why));
        }
    }
    buf_free(&why);
    buf_free(&from);
    buf_free(&to);
}

static bool print_table(const json_t *cluster, error *err)
{
    const json_t *workers = json_object_get(cluster, "workers");
    if (!json_is_array(workers))
        return FAIL(err, "the server's reply lists no workers; is it a Baton router?");
    if (!json_array_size(workers)) {
        puts("No worker has joined this router.");
        return true;
    }
    size_t widths[COUNT_OF(COLUMNS)] = {0}, n_rows = json_array_size(workers) + 1,
           last = COUNT_OF(COLUMNS) - 1;
    buf cell = {0};
    for (size_t row = 0; row < n_rows; row++) {
        for (size_t i = 0; i < last; i++) {
            format_cell(&cell, workers, row, &COLUMNS[i]);
            widths[i] = MAX(widths[i], cell.length);
        }
    }
    for (size_t row = 0; row < n_rows; row++) {
        for (size_t i = 0; i <= last; i++) {
            format_cell(&cell, workers, row, &COLUMNS[i]);
            printf("%-*s%s", (int)widths[i], buf_text(&cell), i == last ? "\n" : "  ");
        }
    }
    buf_free(&cell);
    print_refusals(workers);
    print_broken_pairs(workers);
    return true;
}

static bool print_json(const json_t *cluster, error *err)
{
    json_dumpf(cluster, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
    return terminal_flush(err);
}

int status_command(int argc, char **argv, error *err)
{
    status_settings s = {.api.timeout_ms = API_TIMEOUT_MS};
    flags_result parsed = flags_parse(&STATUS, argc, argv, &s, err);
    if (parsed != FLAGS_RUN)
        return parsed == FLAGS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    json_t *cluster = api_call(&s.api, "/cluster", NULL, err);
    bool ok = cluster && (s.json ? print_json(cluster, err) : print_table(cluster, err));
    json_decref(cluster);
    api_close(&s.api);
    return ok ? STATUS_OK : STATUS_FAILED;
}
