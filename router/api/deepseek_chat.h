/* DeepSeek V3.2 and V4 ship a Python script instead of a chat template. Their formats are built in, as
 * templates that take the instruction texts from that script. */
#pragma once

#include "router/template/chat_template.h"

/* A format for printf, which takes the script's name. */
#define DEEPSEEK_CHAT_MISSING                                                                                \
    "the model has neither a chat template nor %s; `baton pull` fetches that, or --chat-template names a "   \
    "template"

/* `script` is the config's chat_script. Succeeds with *out NULL if that is NULL, or the checkpoint lacks it.
 */
bool deepseek_chat_load(const char *model_dir, const char *script, chat_template **out, error *err);
