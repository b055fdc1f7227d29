/* Parts of a message that hold a document, in any of the APIs. Only plain text can be read. Any thread. */
#pragma once

#include "router/api/content.h"
#include "router/api/fields.h"

bool document_is_part(const json_t *type);

/* Appends the document's name and text. Any other document is refused, unless it `may_be_omitted`: a client
 * cannot take back what a tool returned, so the model is told that it is left out. */
bool document_read(const fields *part, bool may_be_omitted, const char *separator, chat_content *out);
