#include "deploy/baton/cli/remote.h"

#include <ctype.h>
#include <poll.h>
#include <stdio.h>

#include "base/file.h"
#include "base/macros.h"
#include "deploy/baton/client/terminal.h"

enum { MAX_FAILURES = 5, FIRST_WAIT_MS = 250, MAX_WAIT_S = 300, DEFAULT_STALL_S = 30, MAX_STALL_S = 3600 };
enum { MAX_TOKEN_BYTES = 4096, MAX_LISTING_PAGES = 100, SHA1_DIGITS = 40 };

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* HF_TOKEN, or else what `hf auth login` saved, or NULL. */
static char *read_token(void)
{
    buf text = {0};
    const char *given = variable("HF_TOKEN"), *path = variable("HF_TOKEN_PATH");
    if (given) {
        buf_append_text(&text, given);
    } else {
        char *home = hub_home(), *usual = xformat("%s/token", home);
        error absent;
        if (!file_read_text(path ? path : usual, MAX_TOKEN_BYTES, &text, &absent))
            buf_truncate(&text, 0);
        free(usual);
        free(home);
    }
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        buf_truncate(&text, text.length - 1);
    char *token = text.length ? xstrdup(text.data + strspn(text.data, " \t\r\n")) : NULL;
    buf_free(&text);
    return token;
}

static void read_environment(remote *r)
{
    const char *endpoint = variable("HF_ENDPOINT"), *timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    r->endpoint = xstrdup(endpoint ? endpoint : "https://huggingface.co");
    for (size_t n = strlen(r->endpoint); n && r->endpoint[n - 1] == '/'; n--)
        r->endpoint[n - 1] = '\0';
    long stall_s = timeout ? strtol(timeout, NULL, 10) : 0;
    r->stall_s = stall_s > 0 ? (int)MIN(stall_s, MAX_STALL_S) : DEFAULT_STALL_S;
    r->token = read_token();
}

static fetch_result describe_status(remote *r, int status, error *err)
{
    if (status == 200 || status == 206)
        return FETCH_DONE;
    const char *code = http_header(r->http, "X-Error-Code");
    const char *advice = r->token ? "check that HF_TOKEN has access" : "set HF_TOKEN";
    if (code && strcmp(code, "GatedRepo") == 0)
        error_set(err, "the model is gated: accept its terms at %s/%s, and %s", r->endpoint, r->name, advice);
    else if (code && strcmp(code, "RevisionNotFound") == 0)
        error_set(err, "it has no branch, tag or commit %s", r->revision);
    else if (status == 401 || status == 403 || status == 404) /* The hub hides which private models exist. */
        error_set(err, "not found at %s (status %d); check the name, or if it is private, %s", r->endpoint,
                  status, advice);
    else
        error_set(err, "%s answered with status %d", r->endpoint, status);
    return status == 408 || status == 429 || status >= 500 ? FETCH_RETRY : FETCH_FAILED;
}

static fetch_result get(remote *r, http_request request, http_response *response, error *err)
{
    request.token = r->token;
    request.stall_s = r->stall_s;
    request.follow_redirects = true;
    switch (http_send(r->http, &request, response, err)) {
    case HTTP_ANSWERED:
        return describe_status(r, response->status, err);
    case HTTP_UNREACHABLE:
        error_prefix(err, "cannot reach %s", r->endpoint);
        /* Without a network, say so at once; a hub that has answered before may come back. */
        return r->commit[0] ? FETCH_RETRY : FETCH_FAILED;
    case HTTP_BROKEN:
        return FETCH_RETRY;
    default:
        return FETCH_FAILED;
    }
}

/* The seconds until every quota that is used up is renewed, or -1. The header reads "api";r=0;t=55,
 * "files";r=9;t=3, where r is what remains of a quota and t its time, rounded down. */
static long quota_wait_s(const char *header)
{
    long wait_s = -1;
    for (const char *item = header && *header ? header : NULL; item; item = strchr(item + 1, ',')) {
        long remaining = -1, reset_s = -1;
        const char *end = strchrnul(item + 1, ',');
        for (const char *at = strchr(item, ';'); at && at < end; at = strchr(at, ';')) {
            at += strspn(at, "; ");
            if (strncmp(at, "r=", 2) == 0)
                remaining = strtol(at + 2, NULL, 10);
            else if (strncmp(at, "t=", 2) == 0)
                reset_s = strtol(at + 2, NULL, 10);
        }
        if (remaining == 0 && reset_s >= 0)
            wait_s = MAX(wait_s, MIN(reset_s, MAX_WAIT_S) + 1);
    }
    return wait_s;
}

bool remote_wait_to_retry(remote *r, int n_failures, const error *cause)
{
    if (n_failures >= MAX_FAILURES)
        return false;
    const char *asked = http_header(r->http, "Retry-After");
    long asked_s = asked ? strtol(asked, NULL, 10) : quota_wait_s(http_header(r->http, "RateLimit"));
    int wait_ms = asked_s >= 0 ? (int)MIN(asked_s, MAX_WAIT_S) * 1000 : FIRST_WAIT_MS << n_failures;
    error note;
    error_set(&note, "%s; trying again in %g s", cause->message, wait_ms / 1000.0);
    terminal_print_error(&note);
    poll(NULL, 0, wait_ms);
    return true;
}

static json_t *get_json(remote *r, const char *url, error *err)
{
    json_t *json = NULL;
    fetch_result result;
    int n_failures = 0;
    do {
        http_response response;
        result = get(r, (http_request){.url = url}, &response, err);
        if (result == FETCH_DONE &&
            !(json = json_loadb(buf_text(&response.body), response.body.length, 0, NULL)))
            error_set(err, "%s did not answer with JSON; is it a model hub?", r->endpoint);
        buf_free(&response.body);
    } while (result == FETCH_RETRY && remote_wait_to_retry(r, ++n_failures, err));
    return json;
}

static bool pin_commit(remote *r, error *err)
{
    buf url = {0};
    buf_format(&url, "%s/api/models/%s/revision/", r->endpoint, r->name);
    for (const char *c = r->revision; *c; c++)
        buf_format(&url, *c == '/' ? "%%%02X" : "%c", *c);
    json_t *about = get_json(r, url.data, err);
    const char *commit = json_string_value(json_object_get(about, "sha"));
    if (hub_is_hex(commit, HUB_COMMIT_DIGITS))
        snprintf(r->commit, sizeof r->commit, "%s", commit);
    else if (about)
        error_set(err, "%s named no valid commit", r->endpoint);
    json_decref(about);
    buf_free(&url);
    return r->commit[0] != '\0';
}

/* At the repository's top, or one folder below it. */
static bool is_plain_path(const char *path)
{
    const char *slash = strchr(path, '/');
    if (!slash)
        return hub_is_file_name(path);
    char *folder = xformat("%.*s", (int)(slash - path), path);
    bool plain = hub_is_file_name(folder) && hub_is_file_name(slash + 1);
    free(folder);
    return plain;
}

/* Passes over folders, and names that Baton would never ask for. */
static void add_file(remote *r, json_t *entry)
{
    const char *type, *name;
    json_int_t size;
    if (json_unpack(entry, "{s:s, s:s, s:I}", "type", &type, "path", &name, "size", &size) != 0 ||
        strcmp(type, "file") != 0 || !is_plain_path(name) || size < 0)
        return;
    remote_file file = {.name = xstrdup(name), .size = size, .check = CHECK_SIZE};
    json_t *large = json_object_get(entry, "lfs");
    bool is_large = json_is_object(large);
    const char *oid = json_string_value(json_object_get(is_large ? large : entry, "oid"));
    if (hub_is_hex(oid, is_large ? 2 * SHA256_BYTES : SHA1_DIGITS)) {
        file.check = is_large ? CHECK_SHA256 : CHECK_GIT_SHA1;
        snprintf(file.digest, sizeof file.digest, "%s", oid);
    }
    vec_push(&r->files, file);
}

/* Only the query of the Link header is used, so the token stays with the endpoint, even behind a mirror. */
static char *next_page_query(remote *r)
{
    const char *link = http_header(r->http, "Link");
    const char *query = link && strstr(link, "rel=\"next\"") ? strchr(link, '?') : NULL;
    return query ? xformat("%.*s", (int)strcspn(query, ">"), query) : NULL;
}

static bool list_files(remote *r, error *err)
{
    char *query = xstrdup("?recursive=true");
    bool ok = true;
    for (int page = 0; ok && query; page++) {
        char *url = xformat("%s/api/models/%s/tree/%s%s", r->endpoint, r->name, r->commit, query);
        json_t *listing = get_json(r, url, err);
        ok = listing && ((json_is_array(listing) && page < MAX_LISTING_PAGES) ||
                         FAIL(err, "%s gave no usable list of files", r->endpoint));
        for (size_t i = 0; i < json_array_size(listing); i++)
            add_file(r, json_array_get(listing, i));
        json_decref(listing);
        free(url);
        free(query);
        query = next_page_query(r);
    }
    free(query);
    return ok;
}

bool remote_open(remote *r, hub_source source, error *err)
{
    r->name = source.model;
    r->revision = source.revision ? source.revision : "main";
    r->http = http_client_create();
    read_environment(r);
    return pin_commit(r, err) && list_files(r, err);
}

void remote_close(remote *r)
{
    for (size_t i = 0; i < r->files.count; i++)
        free(r->files.items[i].name);
    vec_free(&r->files);
    http_client_free(r->http);
    free(r->token);
    free(r->endpoint);
}

const remote_file *remote_find(const remote *r, const char *file_name)
{
    for (size_t i = 0; i < r->files.count; i++) {
        if (strcmp(r->files.items[i].name, file_name) == 0)
            return &r->files.items[i];
    }
    return NULL;
}

fetch_result remote_fetch(remote *r, const remote_file *file, int64_t first_byte, http_sink *sink,
                          void *context, error *err)
{
    char *url = xformat("%s/%s/resolve/%s/%s", r->endpoint, r->name, r->commit, file->name);
    http_request request = {.url = url, .first_byte = first_byte, .sink = sink, .context = context};
    http_response response;
    fetch_result result = get(r, request, &response, err);
    buf_free(&response.body);
    free(url);
    return result;
}
