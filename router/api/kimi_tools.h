/* From K2.5 on, Kimi's tokenizer class writes the tools in TypeScript before the chat template runs, and the
 * models were trained on that. This does its work. */
#pragma once

#include "router/template/chat_template.h"

/* The writer for a chat template that asks for such text, or else NULL. `chat` may be NULL. */
chat_template *kimi_tools_writer(const chat_template *chat);

/* Sorts the keys in the variable `tools`, and adds the text. A schema that the format cannot express leaves
 * none, and the chat template then shows JSON. */
void kimi_tools_add(const chat_template *writer, json_t *variables);
