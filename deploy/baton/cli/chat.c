/* `baton chat`: one question, or a conversation on a terminal. */
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "deploy/baton/cli/commands.h"
#include "deploy/baton/client/api.h"
#include "deploy/baton/client/attachment.h"
#include "deploy/baton/client/terminal.h"

enum { MAX_PROMPT_BYTES = 16 << 20 };

typedef struct {
    api_client api;
    const char *prompt, *system, *image;
    json_t *attached; /* parts that go with the next question */
    int max_tokens;
    double temperature;
} chat_settings;

typedef struct {
    buf content;
    FILE *open_line; /* the stream whose last line has no newline yet */
    bool cut_short;
} reply;

/* clang-format off */
static const flag FLAGS[] = {
    API_FLAGS(offsetof(chat_settings, api)),
    {"system", "TEXT", FLAG_TEXT, offsetof(chat_settings, system), .help = "A system message"},
    {"image", "FILE|URL", FLAG_TEXT, offsetof(chat_settings, image), .help = "An image to go with the first question"},
    {"max-tokens", "auto|N", FLAG_INT, offsetof(chat_settings, max_tokens), "auto", .min = 1, .max = INT_MAX,
     .help = "The longest reply; auto is what the context allows"},
    {"temperature", "auto|X", FLAG_REAL, offsetof(chat_settings, temperature), "auto", .max = 2,
     .help = "0 always takes the likeliest token; auto is the model's default"},
};
/* clang-format on */

#define KEYS "Ctrl-C ends a reply, /image FILE attaches one, /clear forgets the history, and Ctrl-D leaves.\n"

static const command CHAT = {
    .name = "baton chat",
    .summary =
        "Prints the reply to PROMPT, or to all of standard input. On a terminal without PROMPT it holds a\n"
        "conversation.\n" KEYS,
    .flags = FLAGS,
    .n_flags = COUNT_OF(FLAGS),
    .operand = "[PROMPT]",
    .operand_offset = offsetof(chat_settings, prompt),
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    (void)number;
    interrupted = 1;
}

static void end_line(reply *r)
{
    if (r->open_line) {
        fputc('\n', r->open_line);
        fflush(r->open_line);
    }
    r->open_line = NULL;
}

static bool show(reply *r, FILE *out, const json_t *text, error *err)
{
    buf safe = {0};
    terminal_escape(&safe, json_string_value(text), json_string_length(text), TEXT_MANY_LINES);
    if (safe.length) {
        if (r->open_line != out)
            end_line(r);
        bool dim = out == stderr && isatty(STDERR_FILENO);
        fprintf(out, "%s%s%s", dim ? "\033[2m" : "", safe.data, dim ? "\033[0m" : "");
        r->open_line = safe.data[safe.length - 1] == '\n' ? NULL : out;
    }
    bool ok = fflush(out) == 0 || FAIL(err, "cannot print the reply: %s", strerror(errno));
    buf_free(&safe);
    return ok;
}

static bool on_chunk(void *context, const json_t *chunk, error *err)
{
    reply *r = context;
    const json_t *choice = json_array_get(json_object_get(chunk, "choices"), 0);
    const json_t *delta = json_object_get(choice, "delta"), *content = json_object_get(delta, "content");
    const char *finish = json_string_value(json_object_get(choice, "finish_reason"));
    r->cut_short |= finish && strcmp(finish, "length") == 0;
    if (json_is_string(content))
        buf_append(&r->content, json_string_value(content), json_string_length(content));
    return show(r, stderr, json_object_get(delta, "reasoning_content"), err) && show(r, stdout, content, err);
}

static bool add_message(json_t *messages, const char *role, const char *text, size_t length, error *err)
{
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    if (!message)
        return FAIL(err, "the %s message is not valid UTF-8", role);
    json_array_append_new(messages, message);
    return true;
}

/* Empties `attached`, so that an image that is refused does not fail the next question too. */
static void move_attachments(json_t *attached, json_t *message)
{
    if (!json_array_size(attached))
        return;
    json_t *parts = json_copy(attached);
    json_array_append_new(parts,
                          json_pack("{ss,sO}", "type", "text", "text", json_object_get(message, "content")));
    json_object_set_new(message, "content", parts);
    json_array_clear(attached);
}

static json_t *make_request(const chat_settings *s, json_t *messages)
{
    json_t *body = json_pack("{s:O, s:b}", "messages", messages, "stream", true);
    if (s->max_tokens != FLAG_AUTO)
        json_object_set_new(body, "max_tokens", json_integer(s->max_tokens));
    if (s->temperature != FLAG_AUTO)
        json_object_set_new(body, "temperature", json_real(s->temperature));
    return body;
}

/* Adds the question and its reply to `messages`, or on failure neither. An interrupted reply is kept. */
static bool ask(chat_settings *s, json_t *messages, const char *text, size_t length, error *err)
{
    if (!add_message(messages, "user", text, length, err))
        return false;
    move_attachments(s->attached, json_array_get(messages, json_array_size(messages) - 1));
    json_t *body = make_request(s, messages);
    reply r = {0};
    interrupted = 0;
    signal(SIGINT, on_interrupt);
    bool ok = api_stream(&s->api, "/v1/chat/completions", body, on_chunk, &r, err) || interrupted;
    signal(SIGINT, SIG_DFL);
    if (interrupted && isatty(STDOUT_FILENO))
        r.open_line = stdout; /* The terminal echoed ^C. */
    end_line(&r);
    if (r.cut_short && isatty(STDERR_FILENO))
        fputs("(the reply reached its token limit)\n", stderr);
    ok = ok && add_message(messages, "assistant", buf_text(&r.content), r.content.length, err);
    if (!ok)
        json_array_remove(messages, json_array_size(messages) - 1);
    buf_free(&r.content);
    json_decref(body);
    return ok;
}

/* Terminals put quotes around a file that is dropped on them, and a space after it. */
static bool attach(chat_settings *s, char *source, error *err)
{
    source += strspn(source, " '\"");
    for (size_t length = strlen(source); length && strchr(" '\"", source[length - 1]);)
        source[--length] = '\0';
    return *source ? attachment_add(s->attached, source, err) : FAIL(err, "write /image FILE or /image URL");
}

static bool obey(chat_settings *s, json_t *messages, size_t n_opening, char *line, error *err)
{
    static const char IMAGE[] = "/image";
    if (strcspn(line, " ") == strlen(IMAGE) && strncmp(line, IMAGE, strlen(IMAGE)) == 0)
        return attach(s, line + strlen(IMAGE), err);
    if (strcmp(line, "/clear") != 0)
        return !*line || ask(s, messages, line, strlen(line), err);
    json_array_clear(s->attached);
    while (json_array_size(messages) > n_opening)
        json_array_remove(messages, n_opening);
    return true;
}

static bool converse(chat_settings *s, json_t *messages, error *err)
{
    json_t *models = api_call(&s->api, "/v1/models", NULL, err);
    if (!models)
        return false;
    json_decref(models);
    fputs(KEYS, stderr);
    size_t n_opening = json_array_size(messages), capacity = 0;
    char *line = NULL;
    while (fputs("\n> ", stderr), getline(&line, &capacity, stdin) >= 0) {
        line[strcspn(line, "\n")] = '\0';
        if (!obey(s, messages, n_opening, line, err))
            terminal_print_error(err);
    }
    fputc('\n', stderr);
    free(line);
    return true;
}

static bool read_input(buf *text, error *err)
{
    char block[1 << 16];
    for (size_t got; text->length <= MAX_PROMPT_BYTES && (got = fread(block, 1, sizeof block, stdin));)
        buf_append(text, block, got);
    if (ferror(stdin))
        return FAIL(err, "cannot read standard input: %s", strerror(errno));
    if (text->length > MAX_PROMPT_BYTES)
        return FAIL(err, "standard input is larger than %d bytes", MAX_PROMPT_BYTES);
    while (text->length && text->data[text->length - 1] == '\n')
        buf_truncate(text, text->length - 1);
    return true;
}

static int ask_once(chat_settings *s, json_t *messages, error *err)
{
    buf text = {0};
    if (s->prompt)
        buf_append_text(&text, s->prompt);
    bool ok = (s->prompt || read_input(&text, err)) && (text.length || FAIL(err, "the prompt is empty")) &&
              ask(s, messages, text.data, text.length, err);
    buf_free(&text);
    if (!interrupted)
        return ok ? STATUS_OK : STATUS_FAILED;
    *err = (error){0};
    return STATUS_INTERRUPTED;
}

int chat_command(int argc, char **argv, error *err)
{
    chat_settings s = {.api = {.cancelled = &interrupted, .timeout_ms = API_TIMEOUT_MS}};
    flags_result parsed = flags_parse(&CHAT, argc, argv, &s, err);
    if (parsed != FLAGS_RUN)
        return parsed == FLAGS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    json_t *messages = json_array();
    s.attached = json_array();
    int status;
    if (s.system && !add_message(messages, "system", s.system, strlen(s.system), err))
        status = STATUS_USAGE;
    else if (s.image && !attachment_add(s.attached, s.image, err))
        status = STATUS_FAILED;
    else if (s.prompt || !isatty(STDIN_FILENO))
        status = ask_once(&s, messages, err);
    else
        status = converse(&s, messages, err) ? STATUS_OK : STATUS_FAILED;
    json_decref(messages);
    json_decref(s.attached);
    api_close(&s.api);
    return status;
}
