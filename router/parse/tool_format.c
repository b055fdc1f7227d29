#include "router/parse/tool_format.h"

#include <string.h>

#include "base/macros.h"

/* clang-format off */
#define DEEPSEEK_BLOCK \
    .token = "<｜tool▁calls▁begin｜>", .opener = "<｜tool▁calls▁begin｜>", .closer = "<｜tool▁calls▁end｜>"

#define DSML(prefix, block) \
    .token = "｜DSML｜", .may_omit_opener = true, .opener = "<" prefix block ">", .closer = "\n</" prefix block ">", \
    .call_open = "\n<" prefix "invoke name=\"", .name_close = "\">", .call_close = "\n</" prefix "invoke>", \
    .key_open = "\n<" prefix "parameter name=\"", .value_close = "</" prefix "parameter>", \
    .key_close = "\" string=\"true\">", .json_key_close = "\" string=\"false\">"

#define TOOL_CALL_TAG .token = "<tool_call>", .opener = "<tool_call>", .opens_each_call = true

const tool_format TOOL_FORMATS[] = {
    {"deepseek-v3", DEEPSEEK_BLOCK,
     .call_open = MAYBE_NEWLINE "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", .name_close = "\n```json\n",
     .call_close = "\n```<｜tool▁call▁end｜>"},
    {"deepseek-v3.1", DEEPSEEK_BLOCK,
     .call_open = "<｜tool▁call▁begin｜>", .name_close = "<｜tool▁sep｜>", .call_close = "<｜tool▁call▁end｜>"},
    {"deepseek-v3.2", DSML("｜DSML｜", "function_calls")},
    {"deepseek-v4", DSML("｜DSML｜", "tool_calls")},
    {"deepseek-v4.1", DSML("｜DSML｜ ", "calls")},
    {"qwen3", TOOL_CALL_TAG, .closer = "\n</tool_call>", .json_envelope = true, .may_omit_opener = true,
     .call_open = "\n{\"name\": \"", .name_close = "\", \"arguments\": ", .call_close = "}"},
    {"qwen3.5", TOOL_CALL_TAG, .closer = "\n</tool_call>", .may_omit_opener = true,
     .call_open = "\n<function=", .name_close = ">", .call_close = "\n</function>",
     .key_open = "\n<parameter=", .key_close = ">", .value_close = "</parameter>", .padded_values = true},
    {"glm", TOOL_CALL_TAG, .closer = "",
     .call_open = "", .name_close = "", .call_close = MAYBE_NEWLINE "</tool_call>",
     .key_open = MAYBE_NEWLINE "<arg_key>", .key_close = "</arg_key>" MAYBE_NEWLINE "<arg_value>",
     .value_close = "</arg_value>"},
    {"llama3", .opener = "{", .closer = "}", .bare = true, .json_envelope = true, .opens_each_call = true,
     .call_open = "\"name\": \"", .name_close = "\", \"parameters\": ", .call_close = ""},
};
/* clang-format on */

const size_t N_TOOL_FORMATS = COUNT_OF(TOOL_FORMATS);

const tool_format *tool_format_named(const char *name)
{
    for (size_t i = 0; i < N_TOOL_FORMATS; i++)
        if (!strcmp(TOOL_FORMATS[i].name, name))
            return &TOOL_FORMATS[i];
    return NULL;
}

bool tool_format_mentions(const tool_format *f, const char *text, size_t length)
{
    const char *const parts[] = {f->opener, f->call_open, f->name_close, f->call_close,
                                 f->closer, f->key_open,  f->key_close,  f->value_close};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (parts[i] && memmem(parts[i], strlen(parts[i]), text, length))
            return true;
    return false;
}
