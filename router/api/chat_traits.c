#include "router/api/chat_traits.h"

#include "base/macros.h"
#include "router/parse/parser.h"

static const char *const EFFORTS[] = {"minimal", "low", "medium", "high", "xhigh", "max"};

int32_t chat_token(const tokenizer *t, const char *text)
{
    return t && text ? tokenizer_find(t, text, strlen(text)) : -1;
}

/* Takes `variables`. */
static bool render_shows(const chat_template *template, json_t *variables, const char *word, buf *text)
{
    error unused;
    bool shown = chat_template_render(template, variables, text, &unused) && strstr(buf_text(text), word);
    json_decref(variables);
    return shown;
}

/* One that is hoisted to the top would change the whole prompt, and throw its cache away. */
static bool shows_late_system(const chat_template *template)
{
    buf text = {0};
    json_t *chat =
        json_pack("{s:[{ss,ss},{ss,ss},{ss,ss},{ss,ss},{ss,ss}]}", "messages", "role", "system", "content",
                  "s", "role", "user", "content", "probe_early", "role", "assistant", "content", "a", "role",
                  "system", "content", "probe_late", "role", "user", "content", "u");
    bool shown = render_shows(template, chat, "probe_late", &text);
    const char *early = strstr(buf_text(&text), "probe_early");
    shown &= early && strstr(buf_text(&text), "probe_late") > early;
    buf_free(&text);
    return shown;
}

static unsigned refused_efforts(const chat_template *template)
{
    unsigned refused = 0;
    for (size_t i = 0; i < COUNT_OF(EFFORTS); i++) {
        buf text = {0};
        json_t *chat = json_pack("{s[{ss,ss}],ss,sb,sb,sb}", "messages", "role", "user", "content", "u",
                                 "reasoning_effort", EFFORTS[i], "thinking", true, "enable_thinking", true,
                                 "add_generation_prompt", true);
        refused |= (unsigned)!render_shows(template, chat, "", &text) << i;
        buf_free(&text);
    }
    return refused;
}

/* Of two that are as near, the higher. */
const char *chat_traits_nearest_effort(const chat_traits *traits, const char *effort)
{
    size_t asked = 0;
    while (asked < COUNT_OF(EFFORTS) && strcmp(effort, EFFORTS[asked]) != 0)
        asked++;
    for (size_t i = 0; asked < COUNT_OF(EFFORTS) && i < 2 * COUNT_OF(EFFORTS); i++) {
        size_t grade = i % 2 ? asked + (i + 1) / 2 : asked - i / 2;
        if (grade < COUNT_OF(EFFORTS) && !(traits->refused_efforts >> grade & 1))
            return EFFORTS[grade];
    }
    return effort;
}

const char *chat_traits_tool_format(const chat_traits *traits)
{
    return traits->tool_format ? traits->tool_format->name : "none";
}

const char *chat_traits_reasoning_format(const chat_traits *traits)
{
    return traits->think_token >= 0 ? "think" : "none";
}

/* Takes `arguments`. */
static json_t *chat_with_call(json_t *arguments, const char *content)
{
    json_t *tool = json_pack("{ss,s{ss,ss,s{ss,s{}}}}", "type", "function", "function", "name", "probe_tool",
                             "description", "d", "parameters", "type", "object", "properties");
    json_t *call = json_pack("{ss,ss,s{ss,so}}", "id", "123456789", "type", "function", "function", "name",
                             "probe_call", "arguments", arguments);
    return json_pack("{s[o],s[{ss,ss},{ss,ss?,s[o]}]}", "tools", tool, "messages", "role", "user", "content",
                     "probe_user", "role", "assistant", "content", content, "tool_calls", call);
}

static bool reads_call(const tool_format *format, const char *turn, const char *arguments)
{
    parse_rules rules = {.format = format};
    parser p;
    pieces said = {0};
    parser_init(&p, &rules);
    parser_push(&p, turn, strlen(turn), &said);
    bool read = parser_finish(&p, false, &said) == PARSED_CALLS && strstr(buf_text(&said.text), arguments);
    parser_free(&p);
    pieces_free(&said);
    return read;
}

/* A model writes its calls as its template writes past ones. */
static void probe_tools(const chat_template *template, chat_traits *out)
{
    static const char ARGUMENTS[] = "{\"key\": \"value\"}";
    buf text = {0};
    for (int attempt = 0; attempt < 4 && !out->tool_format; attempt++) {
        bool as_text = attempt % 2, null = attempt / 2;
        buf_truncate(&text, 0);
        json_t *arguments = as_text ? json_string(ARGUMENTS) : json_loads(ARGUMENTS, 0, NULL);
        json_t *chat = chat_with_call(arguments, null ? NULL : "");
        out->shows_calls |= render_shows(template, json_incref(chat), "probe_call", &text);
        const char *turn = strstr(buf_text(&text), "probe_user");
        for (size_t i = 0; turn && i < N_TOOL_FORMATS && !out->tool_format; i++)
            if (reads_call(&TOOL_FORMATS[i], turn, ARGUMENTS))
                out->tool_format = &TOOL_FORMATS[i];
        out->calls_need_null = out->tool_format && null;
        json_t *messages = json_object_get(chat, "messages");
        json_array_append_new(messages, json_pack("{ss,ss,ss}", "role", "tool", "tool_call_id", "123456789",
                                                  "content", "probe_result"));
        out->shows_results |= render_shows(template, json_incref(chat), "probe_result", &text);
        buf_truncate(&text, 0);
        while (json_array_size(messages) > 1)
            json_array_remove(messages, 1);
        out->shows_tools |= render_shows(template, chat, "probe_tool", &text);
    }
    buf_free(&text);
}

static bool choose_format(const char *name, chat_traits *out, error *err)
{
    if (!name || !strcmp(name, "auto") || (out->tool_format = tool_format_named(name)) ||
        (out->calls_as_text = !strcmp(name, "none")))
        return true;
    buf names = {0};
    for (size_t i = 0; i < N_TOOL_FORMATS; i++)
        buf_format(&names, ", %s", TOOL_FORMATS[i].name);
    error_set(err, "--tool-format must be one of auto, none%s; not \"%.40s\"", buf_text(&names), name);
    buf_free(&names);
    return false;
}

bool chat_traits_find(const chat_template *template, const tokenizer *t, const char *format_name,
                      chat_traits *out, error *err)
{
    *out =
        (chat_traits){.think_token = chat_token(t, "<think>"), .end_think_token = chat_token(t, "</think>")};
    if (out->think_token < 0 || out->end_think_token < 0)
        out->think_token = out->end_think_token = -1;
    if (template) {
        out->shows_late_system = shows_late_system(template);
        out->refused_efforts = refused_efforts(template);
        probe_tools(template, out);
    }
    return choose_format(format_name, out, err);
}
