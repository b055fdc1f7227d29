#include "router/api/deepseek_chat.h"

#include <string.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/macros.h"
#include "router/api/python_constant.h"

enum { MAX_SCRIPT_BYTES = 1 << 20 };

/* clang-format off */

/* Neither format has a marker for a later system message. Refusing one makes it part of the user's turn. */
#define SYSTEM_PROMPT \
    "{% if messages[1:] | selectattr('role', 'eq', 'system') | list %}" \
        "{{ raise_exception('only the first message may be a system message') }}" \
    "{% endif %}" \
    "{{ messages[0].content if messages[0].role == 'system' }}" \
    "{% if tools %}" \
        "{{ '\n\n' ~ tools_text.format(" \
            "tool_schemas=tools | map(attribute='function') | map('tojson') | join('\n')," \
            "dsml_token='｜DSML｜', thinking_start_token='<think>', thinking_end_token='</think>') }}" \
    "{% endif %}"

/* Sets `asked.last` to the index of the last message with one of these roles. */
#define FIND_LAST(roles) \
    "{% set asked = namespace(last=-1) %}" \
    "{% for m in messages %}" \
        "{% if m.role in " roles " %}{% set asked.last = loop.index0 %}{% endif %}" \
    "{% endfor %}"

/* The assistant's message `m`. */
#define REPLY(shows_reasoning, block) \
    "{{ m.reasoning_content ~ '</think>' if " shows_reasoning " }}{{ m.content }}" \
    "{% for past in m.tool_calls %}" \
        "{{ '\n\n<｜DSML｜" block ">' if loop.first }}" \
        "{{ '\n<｜DSML｜invoke name=\"' ~ past.function.name ~ '\">\n' }}" \
        "{% for key, value in past.function.arguments.items() %}" \
            "<｜DSML｜parameter name=\"{{ key }}\" string=\"{{ value is string | tojson }}\">" \
            "{{ value if value is string else value | tojson }}</｜DSML｜parameter>{{ '\n' if not loop.last }}" \
        "{% endfor %}" \
        "{{ '\n</｜DSML｜invoke>' }}{{ '\n</｜DSML｜" block ">' if loop.last }}" \
    "{% endfor %}" \
    "<｜end▁of▁sentence｜>"

static const char V32[] =
    "<｜begin▁of▁sentence｜>" SYSTEM_PROMPT FIND_LAST("['user']")
    "{% for m in messages %}"
        "{% set thinks = thinking and loop.index0 >= asked.last %}"
        "{% set opens_reply = add_generation_prompt or not loop.last %}"
        "{% set marker = '<think>' if thinks else '</think>' %}"
        "{% if m.role == 'user' %}"
            "<｜User｜>{{ m.content }}{{ '<｜Assistant｜>' ~ marker if opens_reply }}"
        "{% elif m.role == 'tool' %}"
            "{{ '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' }}"
            "{{ '\n<result>' ~ m.content }}</result>"
            "{% if loop.last or loop.nextitem.role != 'tool' %}"
                "{{ '\n</function_results>' }}{{ '\n\n' ~ marker if opens_reply }}"
            "{% endif %}"
        "{% elif m.role == 'assistant' %}"
            REPLY("thinks", "function_calls")
        "{% endif %}"
    "{% endfor %}";

/* Adjacent user messages and results are one turn, in which the results take the order of their calls. */
static const char V4[] =
    "<｜begin▁of▁sentence｜>"
    "{% set effort = 'max' if reasoning_effort == 'xhigh' else reasoning_effort or default_effort %}"
    "{{ efforts.get(effort, '') if thinking }}" SYSTEM_PROMPT FIND_LAST("['user', 'tool']")
    "{% set keeps_reasoning = tools or drop_thinking is false %}"
    "{% set turn = namespace(parts=[], results=[], ids=[]) %}"
    "{% for m in messages %}"
        "{% set thinks = thinking and (keeps_reasoning or loop.index0 >= asked.last) %}"
        "{% if m.role == 'assistant' %}"
            "{% set turn.ids = m.tool_calls | map(attribute='id') | list or turn.ids %}"
            REPLY("thinks", "tool_calls")
        "{% elif m.role == 'tool' %}"
            "{% set rank = turn.ids.index(m.tool_call_id) if m.tool_call_id and m.tool_call_id in turn.ids else 0 %}"
            "{% set turn.results = turn.results + [{'rank': rank, 'text': m.content}] %}"
            "{% set turn.parts = turn.parts + [turn.results | length - 1] %}"
        "{% elif m.role == 'user' %}"
            "{% set turn.parts = turn.parts + [m.content] %}"
        "{% endif %}"
        "{% if turn.parts and (loop.last or loop.nextitem.role == 'assistant') %}"
            "{% set results = turn.results | sort(attribute='rank') %}"
            "{% for part in turn.parts %}"
                "{{ '<｜User｜>' if loop.first else '\n\n' }}"
                "{{ part if part is string else '<tool_result>' ~ results[part].text ~ '</tool_result>' }}"
            "{% endfor %}"
            "{{ '<｜Assistant｜>' ~ ('<think>' if thinks else '</think>') if add_generation_prompt or not loop.last }}"
            "{% set turn.parts = [] %}{% set turn.results = [] %}"
        "{% endif %}"
    "{% endfor %}";

/* clang-format on */

typedef struct {
    const char *script, *tools_constant, *template;
} format;

static const format FORMATS[] = {
    {"encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE", V32},
    {"encoding/encoding_dsv4.py", "TOOLS_TEMPLATE", V4},
};

static const format *format_of(const char *script)
{
    const format *f = FORMATS;
    while (strcmp(f->script, script) != 0)
        CHECK(++f < FORMATS + COUNT_OF(FORMATS));
    return f;
}

/* Leaves `object` alone if the script has no such constant. */
static bool copy_constant(const buf *script, const char *name, json_type type, json_t *object,
                          const char *key, error *err)
{
    json_t *value;
    if (!python_constant_read(script, name, &value, err))
        return false;
    if (!value)
        return true;
    json_object_set_new(object, key, value);
    return json_typeof(value) == type ||
           FAIL(err, "%s is not a %s", name, type == JSON_STRING ? "string" : "dict");
}

/* The first V4 has a text for one effort, and later ones have a table. */
static bool read_texts(const buf *script, const format *f, json_t *texts, error *err)
{
    json_t *efforts = json_object();
    json_object_set_new(texts, "efforts", efforts);
    return copy_constant(script, "REASONING_EFFORT_MAX", JSON_STRING, efforts, "max", err) &&
           copy_constant(script, "REASONING_EFFORT_PROMPTS", JSON_OBJECT, texts, "efforts", err) &&
           copy_constant(script, "DEFAULT_REASONING_EFFORT", JSON_STRING, texts, "default_effort", err) &&
           copy_constant(script, f->tools_constant, JSON_STRING, texts, "tools_text", err) &&
           (json_object_get(texts, "tools_text") || FAIL(err, "%s is missing", f->tools_constant));
}

/* A text with a placeholder that is not known here would otherwise fail only once a request has tools. */
static bool lists_tools(const chat_template *t, const format *f, error *err)
{
    json_t *chat = json_pack("{s[{ss,ss}],s[{s{ss}}]}", "messages", "role", "user", "content", "u", "tools",
                             "function", "name", "probe_tool");
    buf text = {0};
    bool ok = chat_template_render(t, chat, &text, err) &&
              (strstr(buf_text(&text), "probe_tool") || FAIL(err, "it has no {tool_schemas}"));
    if (!ok)
        error_prefix(err, "cannot fill in %s", f->tools_constant);
    buf_free(&text);
    json_decref(chat);
    return ok;
}

static chat_template *load(const char *path, const format *f, error *err)
{
    buf script = {0};
    json_t *texts = json_object();
    chat_template *t = NULL;
    if (file_read_text(path, MAX_SCRIPT_BYTES, &script, err)) {
        t = read_texts(&script, f, texts, err) ? chat_template_create(f->template, texts) : NULL;
        if (!t || !lists_tools(t, f, err)) {
            error_prefix(err, "cannot use %s, so --chat-template must name a template", path);
            chat_template_free(t);
            t = NULL;
        }
    }
    json_decref(texts);
    buf_free(&script);
    return t;
}

bool deepseek_chat_load(const char *model_dir, const char *script, chat_template **out, error *err)
{
    *out = NULL;
    if (!script)
        return true;
    char *path = xformat("%s/%s", model_dir, script);
    bool ok = !file_exists(path) || (*out = load(path, format_of(script), err));
    free(path);
    return ok;
}
