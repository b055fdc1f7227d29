#include "router/http/head.h"

#include <ctype.h>
#include <strings.h>

enum { MAX_FIELDS = 256, MAX_LENGTH_DIGITS = 18 };

static const char BLANKS[] = " \t";

static bool is_token(const char *text)
{
    const char *at = text;
    while (*at && (isalnum((unsigned char)*at) || strchr("!#$%&'*+-.^_`|~", *at)))
        at++;
    return at > text && !*at;
}

static bool has_control_character(const buf *text)
{
    for (size_t i = 0; i < text->length; i++) {
        char c = text->data[i];
        if (iscntrl((unsigned char)c) && c != '\t' && c != '\n' && !(c == '\r' && text->data[i + 1] == '\n'))
            return true;
    }
    return false;
}

static char *take_line(char **rest)
{
    char *line = strsep(rest, "\n");
    if (line)
        line[strcspn(line, "\r")] = '\0';
    return line;
}

/* A proxy's request names the scheme and host too. */
static const char *path_of(char *target)
{
    target[strcspn(target, "?#")] = '\0';
    const char *host = *target == '/' ? NULL : strstr(target, "://");
    return host ? strchrnul(host + 3, '/') : target;
}

static bool parse_first_line(http_head *head, char *line, error *err)
{
    char *method = strsep(&line, " "), *target = strsep(&line, " ");
    if (!line || !is_token(method) || !*target ||
        (strcmp(line, "HTTP/1.1") != 0 && strcmp(line, "HTTP/1.0") != 0))
        return FAIL(err, "the first line must be METHOD PATH HTTP/1.1");
    head->is_old = strcmp(line, "HTTP/1.0") == 0;
    head->method = method;
    head->path = path_of(target);
    return true;
}

static bool parse_field(http_head *head, char *line, error *err)
{
    const char *name = strsep(&line, ":");
    if (!line || !is_token(name))
        return FAIL(err, "header line %zu must be NAME: VALUE", head->fields.count + 1);
    if (head->fields.count == MAX_FIELDS)
        return FAIL(err, "there are more than %d header lines", MAX_FIELDS);
    line += strspn(line, BLANKS);
    for (char *end = line + strlen(line); end > line && strchr(BLANKS, end[-1]); end--)
        end[-1] = '\0';
    vec_push(&head->fields, (http_field){name, line});
    return true;
}

/* Whether a field of that name has `word` in its list. */
static bool lists(const http_head *head, const char *name, const char *word)
{
    static const char SEPARATORS[] = " \t,";
    for (size_t i = 0; i < head->fields.count; i++) {
        const http_field *field = &head->fields.items[i];
        if (strcasecmp(field->name, name) != 0)
            continue;
        for (const char *at = field->value; *(at += strspn(at, SEPARATORS));) {
            size_t length = strcspn(at, SEPARATORS);
            if (length == strlen(word) && strncasecmp(at, word, length) == 0)
                return true;
            at += length;
        }
    }
    return false;
}

static bool parse_framing(http_head *head, error *err)
{
    size_t n_framings = 0;
    for (size_t i = 0; i < head->fields.count; i++) {
        const char *name = head->fields.items[i].name;
        n_framings += !strcasecmp(name, "Content-Length") || !strcasecmp(name, "Transfer-Encoding");
    }
    if (n_framings > 1)
        return FAIL(err, "there may be only one Content-Length or Transfer-Encoding");
    const char *length = http_head_field(head, "Content-Length");
    const char *coding = http_head_field(head, "Transfer-Encoding");
    if (coding && (head->is_old || strcasecmp(coding, "chunked") != 0))
        return FAIL(err, "Transfer-Encoding must be chunked, and needs HTTP/1.1");
    if (length && (!*length || length[strspn(length, "0123456789")] || strlen(length) > MAX_LENGTH_DIGITS))
        return FAIL(err, "Content-Length must be a number of at most %d digits", MAX_LENGTH_DIGITS);
    head->chunked = coding != NULL;
    head->body_bytes = length ? strtoull(length, NULL, 10) : 0;
    return true;
}

bool http_head_parse(http_head *head, error *err)
{
    if (has_control_character(&head->text))
        return FAIL(err, "the headers hold a control character");
    char *rest = head->text.data;
    CHECK(rest);
    if (!parse_first_line(head, take_line(&rest), err))
        return false;
    for (char *line; (line = take_line(&rest)) && *line;)
        if (!parse_field(head, line, err))
            return false;
    if (!parse_framing(head, err))
        return false;
    head->keep_alive =
        !lists(head, "Connection", "close") && (!head->is_old || lists(head, "Connection", "keep-alive"));
    head->expects_continue = !head->is_old && lists(head, "Expect", "100-continue");
    return true;
}

const char *http_head_field(const http_head *head, const char *name)
{
    for (size_t i = 0; i < head->fields.count; i++)
        if (strcasecmp(head->fields.items[i].name, name) == 0)
            return head->fields.items[i].value;
    return NULL;
}

void http_head_free(http_head *head)
{
    buf_free(&head->text);
    vec_free(&head->fields);
    *head = (http_head){0};
}
