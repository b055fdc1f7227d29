#include "router/api/content.h"

static json_t *take_text(chat_content *c)
{
    json_t *text = json_stringn_nocheck(buf_text(&c->text), c->text.length);
    buf_free(&c->text);
    return text;
}

static void close_text(chat_content *c)
{
    if (c->text.length)
        json_array_append_new(c->parts, json_pack("{ss,so}", "type", "text", "text", take_text(c)));
}

void content_add_text(chat_content *c, const char *separator, const char *text, size_t length)
{
    if (c->text.length)
        buf_append_text(&c->text, separator);
    buf_append(&c->text, text, length);
}

void content_add_image(chat_content *c, json_t *part)
{
    if (!c->parts)
        c->parts = json_array();
    close_text(c);
    json_array_append_new(c->parts, part);
}

void content_add(chat_content *c, const char *separator, const json_t *finished)
{
    if (json_is_string(finished))
        content_add_text(c, separator, json_string_value(finished), json_string_length(finished));
    for (size_t i = 0; i < json_array_size(finished); i++) {
        json_t *part = json_array_get(finished, i), *text = json_object_get(part, "text");
        if (text)
            content_add(c, separator, text);
        else
            content_add_image(c, json_incref(part));
    }
}

bool content_is_empty(const chat_content *c)
{
    return !c->parts && !c->text.length;
}

json_t *content_finish(chat_content *c)
{
    if (!c->parts)
        return take_text(c);
    close_text(c);
    json_t *parts = c->parts;
    buf_free(&c->text);
    c->parts = NULL;
    return parts;
}
