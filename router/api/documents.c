#include "router/api/documents.h"

#include "base/utf8.h"
#include "router/api/data_url.h"

bool document_is_part(const json_t *type)
{
    return json_is_text(type, "document") || json_is_text(type, "search_result") ||
           json_is_text(type, "file") || json_is_text(type, "input_file");
}

static void add_line(buf *text, const json_t *string)
{
    buf_append(text, json_string_value(string), json_string_length(string));
    buf_append_text(text, json_string_length(string) ? "\n" : "");
}

static bool add_text_blocks(const json_t *content, buf *text)
{
    add_line(text, content);
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *block = json_field(json_array_get(content, i), "text");
        if (!json_is_string(block))
            return false;
        add_line(text, block);
    }
    return json_is_string(content) || json_is_array(content);
}

/* Media types are often wrong, so the bytes decide. */
static bool add_encoded(const json_t *data, buf *text)
{
    if (!json_is_string(data))
        return false;
    buf url = {0}, file = {0};
    buf_append_text(&url, is_data_url(json_string_value(data)) ? "" : "data:;base64,");
    buf_append(&url, json_string_value(data), json_string_length(data));
    bool is_text = data_url_decode(url.data, url.length, &file, &(error){0}) && file.length &&
                   utf8_is_valid((text_span){buf_text(&file), file.length}) &&
                   strlen(file.data) == file.length && strncmp(file.data, "%PDF", 4) != 0;
    if (is_text)
        buf_format(text, "%s\n", file.data + utf8_mark_length((text_span){file.data, file.length}));
    buf_free(&url);
    buf_free(&file);
    return is_text;
}

static bool add_document(const json_t *part, buf *text)
{
    const json_t *source = json_field(part, "source"), *kind = json_field(source, "type");
    const json_t *file = json_field(part, "file") ? json_field(part, "file") : part;
    add_line(text, json_field(part, "title"));
    add_line(text, json_field(file, "filename"));
    add_line(text, json_field(part, "context"));
    add_line(text, source);
    if (json_is_text(kind, "text"))
        return add_text_blocks(json_field(source, "data"), text);
    if (json_is_text(kind, "content") || json_is_string(source))
        return add_text_blocks(json_field(kind ? source : part, "content"), text);
    return add_encoded(source ? json_field(source, "data") : json_field(file, "file_data"), text);
}

bool document_read(const fields *part, bool may_be_omitted, const char *separator, chat_content *out)
{
    static const char OMITTED[] = "[A document is left out here, as only plain text can be read.]";
    buf text = {0};
    bool is_text = add_document(part->object, &text);
    if (is_text)
        content_add_text(out, separator, buf_text(&text), text.length - (text.length > 0));
    else if (may_be_omitted)
        content_add_text(out, separator, OMITTED, strlen(OMITTED));
    buf_free(&text);
    if (is_text || may_be_omitted)
        return true;
    /* On the last words, Claude Code drops the block from its history and tries again. */
    field_fail(part, "type",
               "\"%s\" is supported only for plain text that is in the request "
               "(capability_rejected: document_block)",
               json_string_value(json_field(part->object, "type")));
    part->err->code = "unsupported_parameter";
    return false;
}
