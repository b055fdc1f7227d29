#include "deploy/baton/trace/trace.h"

#include <errno.h>
#include <math.h>

#include "base/buf.h"
#include "base/json_field.h"
#include "base/macros.h"
#include "base/random.h"

enum { MAX_LINE_BYTES = 16 << 20, MAX_LINES = 4 * TRACE_MAX_REQUESTS, MAX_IDS = 1 << 28 };

/* Leaves room for milliseconds since 1970. */
#define MAX_TIMESTAMP_MS 1e14

/* Takes 7.0 for 7, as far as a double tells whole numbers apart. */
static bool read_id(const json_t *json, uint64_t *id)
{
    double real = json_real_value(json);
    bool is_whole_real = json_is_real(json) && fabs(real) < 0x1p53 && real == floor(real);
    *id = (uint64_t)(is_whole_real ? (int64_t)real : json_integer_value(json));
    return is_whole_real || json_is_integer(json);
}

static bool read_ids(trace *t, const json_t *ids, trace_request *request, error *err)
{
    if (!json_is_array(ids))
        return FAIL(err, "hash_ids %s", ids ? "must be a list of whole numbers" : "is missing");
    request->first_id = (int)t->ids.count;
    request->n_ids = CEIL_DIV(request->n_input, t->block_tokens);
    if (json_array_size(ids) != (size_t)request->n_ids)
        return FAIL(err, "input_length %d needs %d hash_ids with blocks of %d tokens, not %zu",
                    request->n_input, request->n_ids, t->block_tokens, json_array_size(ids));
    if (t->ids.count + request->n_ids > MAX_IDS)
        return FAIL(err, "the trace has more than %d blocks", MAX_IDS);
    for (int i = 0; i < request->n_ids; i++) {
        uint64_t id;
        if (!read_id(json_array_get(ids, i), &id))
            return FAIL(err, "hash_ids[%d] must be a whole number", i);
        vec_push(&t->ids, id);
    }
    return true;
}

static bool read_request(trace *t, const json_t *json, int line, error *err)
{
    if (!json_is_object(json))
        return FAIL(err, "expected one JSON object on each line");
    if (t->requests.count == TRACE_MAX_REQUESTS)
        return FAIL(err, "the trace has more than %d requests", TRACE_MAX_REQUESTS);
    trace_request r = {.arrival_ms = -1, .n_output = -1, .line = line};
    if (!json_field_double(json, "timestamp", 0, MAX_TIMESTAMP_MS, &r.arrival_ms, err) ||
        !json_field_int(json, "input_length", 1, TRACE_MAX_TOKENS, &r.n_input, err) ||
        !json_field_int(json, "output_length", 0, TRACE_MAX_TOKENS, &r.n_output, err) ||
        !read_ids(t, json_field(json, "hash_ids"), &r, err))
        return false;
    r.n_output = MAX(r.n_output, 1); /* A server draws a token even for an empty reply. */
    vec_push(&t->requests, r);
    return true;
}

static bool starts_with(const buf *text, const char *prefix)
{
    return strncmp(buf_text(text), prefix, strlen(prefix)) == 0;
}

static bool parse_line(trace *t, buf *text, int line, error *err)
{
    if (starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff"))
        return FAIL(err, "the file is UTF-16; save it as UTF-8");
    if (starts_with(text, "\x1f\x8b"))
        return FAIL(err, "the file is compressed; unpack it with gunzip");
    if (starts_with(text, "\xef\xbb\xbf"))
        buf_drop_front(text, 3);
    if (strspn(buf_text(text), " \t") == text->length)
        return true;
    json_error_t where;
    json_t *json = json_loadb(text->data, text->length, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &where);
    bool ok = json ? read_request(t, json, line, err)
                   : FAIL(err, "expected one JSON object on each line: %s", where.text);
    json_decref(json);
    return ok;
}

/* Lines end in LF, CRLF or CR. */
static bool read_line(FILE *file, buf *text, error *err)
{
    buf_truncate(text, 0);
    int c;
    while ((c = getc_unlocked(file)) != EOF && c != '\n' && c != '\r') {
        if (text->length == MAX_LINE_BYTES)
            return FAIL(err, "the line is longer than %d bytes", MAX_LINE_BYTES);
        buf_append_byte(text, (char)c);
    }
    if (c == '\r' && (c = getc_unlocked(file)) != '\n')
        ungetc(c, file);
    return !ferror(file) || FAIL(err, "cannot read it: %s", strerror(errno));
}

static bool read_lines(trace *t, FILE *file, const char *path, error *err)
{
    buf text = {0};
    bool ok = true;
    for (int line = 1; ok && !feof(file); line++) {
        ok = line <= MAX_LINES ? read_line(file, &text, err) && parse_line(t, &text, line, err)
                               : FAIL(err, "the trace has more than %d lines", MAX_LINES);
        if (!ok)
            error_prefix(err, "%s, line %d", path, line);
    }
    buf_free(&text);
    return ok && (t->requests.count || FAIL(err, "%s holds no requests", path));
}

static int by_arrival(const void *left, const void *right)
{
    const trace_request *a = left, *b = right;
    if (a->arrival_ms != b->arrival_ms)
        return a->arrival_ms < b->arrival_ms ? -1 : 1;
    return a->line - b->line;
}

bool trace_read(const char *path, int block_tokens, trace *out, error *err)
{
    CHECK(block_tokens >= 1 && block_tokens <= TRACE_MAX_TOKENS);
    *out = (trace){.block_tokens = block_tokens};
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL(err, "cannot open %s: %s", path, strerror(errno));
    bool ok = read_lines(out, file, path, err);
    fclose(file);
    if (!ok) {
        trace_free(out);
        return false;
    }
    qsort(out->requests.items, out->requests.count, sizeof(trace_request), by_arrival);
    double earliest_ms = out->requests.items[0].arrival_ms;
    for (size_t i = 0; i < out->requests.count; i++)
        out->requests.items[i].arrival_ms -= earliest_ms;
    return true;
}

void trace_free(trace *t)
{
    vec_free(&t->requests);
    vec_free(&t->ids);
}

static int scaled(int n_tokens, double scale)
{
    CHECK(scale > 0 && scale <= 1);
    return (int)fmax(round(n_tokens * scale), 1);
}

void trace_shrink(trace *t, double input_scale, double output_scale)
{
    int before = t->block_tokens;
    t->block_tokens = scaled(before, input_scale);
    for (size_t i = 0; i < t->requests.count; i++) {
        trace_request *r = &t->requests.items[i];
        r->n_input = (int)CEIL_DIV((int64_t)r->n_input * t->block_tokens, before);
        r->n_output = scaled(r->n_output, output_scale);
    }
}

void trace_block_tokens(uint64_t id, int n_tokens, uint64_t seed, int vocab, token_vec *out)
{
    uint64_t state = random_at(random_mix(seed), id);
    vec_reserve(out, out->count + n_tokens);
    for (int i = 0; i < n_tokens; i++)
        out->items[out->count++] = (int32_t)random_below(&state, vocab);
}

void trace_tokens(const trace *t, const trace_request *request, uint64_t seed, int vocab, token_vec *out)
{
    for (int i = 0; i < request->n_ids; i++) {
        int n_tokens = MIN(t->block_tokens, request->n_input - i * t->block_tokens);
        trace_block_tokens(t->ids.items[request->first_id + i], n_tokens, seed, vocab, out);
    }
}
