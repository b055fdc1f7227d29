#include "router/dialects/responses_tools.h"

#include "router/dialects/translation.h"

/* `space` may be NULL. */
static json_t *join_names(const json_t *space, const json_t *name)
{
    size_t length = json_string_length(space);
    if (!length)
        return json_incref((json_t *)name);
    const char *prefix = json_string_value(space);
    return json_pack("s++", prefix, prefix[length - 1] == '_' ? "" : "__", json_string_value(name));
}

json_t *responses_function_name(const fields *item)
{
    const json_t *name, *space = NULL;
    if (!field_required_string(item, "name", &name) || !field_string(item, "namespace", &space))
        return NULL;
    return join_names(space, name);
}

/* The model is shown a custom tool's grammar, but is not held to it. */
static json_t *custom_schema(const fields *tool)
{
    const char *grammar = json_string_value(json_field(json_field(tool->object, "format"), "definition"));
    return json_pack("{ss,s{s{ss,ss+}},s[s]}", "type", "object", "properties", "input", "type", "string",
                     "description", grammar ? "Text in this grammar:\n" : "Free text", grammar ? grammar : "",
                     "required", "input");
}

/* Where tools go. */
typedef struct {
    json_t *request, *origins;
    bool repeats; /* a tool may have been given before, and then stays as it was */
} tool_list;

/* Codex offers these by default. The model is not told of them, so it does without. */
static bool is_dispensable(const json_t *type)
{
    return strncmp(json_string_value(type), "web_search", strlen("web_search")) == 0 ||
           json_is_text(type, "image_generation");
}

/* Takes `function`, the name that the model sees, and `origin`. */
static bool add_tool(const tool_list *list, const fields *tool, json_t *function, const json_t *schema,
                     json_t *origin)
{
    bool known = json_object_get(list->origins, json_string_value(function));
    bool ok = known ? list->repeats || FIELD_FAIL(tool, "name", "is that of an earlier tool")
                    : translation_add_tool(list->request, tool, function, schema);
    if (!known)
        json_object_set(list->origins, json_string_value(function), origin);
    json_decref(function);
    json_decref(origin);
    return ok;
}

static bool read_tool(const tool_list *list, const fields *tool, const json_t *space)
{
    const json_t *type, *name;
    fields parameters;
    if (!field_required_string(tool, "type", &type) || !field_object(tool, "parameters", &parameters))
        return false;
    if (json_is_text(type, TOOL_SEARCH) && json_is_text(json_field(tool->object, "execution"), "client"))
        return add_tool(list, tool, json_string(TOOL_SEARCH), parameters.object,
                        json_pack("{sb}", "search", true));
    /* Tools that wait for the server's search are all shown anyway. */
    if (json_is_text(type, TOOL_SEARCH) || is_dispensable(type)) {
        translation_note_ignored(list->request, "tools", type);
        return true;
    }
    bool custom = json_is_text(type, "custom");
    if (!custom && !json_is_text(type, "function"))
        return FIELD_UNSUPPORTED(tool, "type",
                                 "\"%.40s\" is not supported: only tools that the client runs are",
                                 json_string_value(type));
    if (!field_required_string(tool, "name", &name))
        return false;
    json_t *schema = custom ? custom_schema(tool) : NULL;
    bool ok = add_tool(list, tool, join_names(space, name), custom ? schema : parameters.object,
                       json_pack("{sO,sO*,sb}", "name", name, "namespace", space, "custom", custom));
    json_decref(schema);
    return ok;
}

static bool read_namespace(const tool_list *list, const fields *space)
{
    const json_t *name, *tools = NULL;
    fields tool;
    bool ok = field_required_string(space, "name", &name) && field_list(space, "tools", &tools);
    /* Each of its tools gets a copy of the name. */
    enum { MAX_NAME_BYTES = 256 };
    if (ok && json_string_length(name) > MAX_NAME_BYTES)
        return FIELD_FAIL(space, "name", "may be at most %d bytes long", MAX_NAME_BYTES);
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = field_item(space, "tools", i, &tool) && read_tool(list, &tool, name);
    return ok;
}

static bool read_list(const tool_list *list, const fields *owner)
{
    const json_t *tools;
    fields tool;
    bool ok = field_list(owner, "tools", &tools);
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = field_item(owner, "tools", i, &tool) &&
             (json_is_text(json_field(tool.object, "type"), "namespace") ? read_namespace(list, &tool)
                                                                         : read_tool(list, &tool, NULL));
    return ok;
}

bool responses_add_tools(const fields *item, json_t *request, json_t *origins)
{
    return read_list(&(tool_list){request, origins, .repeats = true}, item);
}

/* NULL on an error. */
static json_t *read_reference(const fields *reference)
{
    const json_t *type;
    if (!field_required_string(reference, "type", &type) ||
        !(json_is_text(type, "function") || json_is_text(type, "custom") ||
          FIELD_UNSUPPORTED(reference, "type", "\"%.40s\" is not supported", json_string_value(type))))
        return NULL;
    json_t *name = responses_function_name(reference);
    json_t *translated = name ? translation_tool_reference(name) : NULL;
    json_decref(name);
    return translated;
}

static bool read_allowed_tools(const fields *choice, json_t *request)
{
    const json_t *list;
    json_t *allowed = json_array();
    json_object_set_new(request, "tool_choice",
                        json_pack("{ss,s{sO*,so}}", "type", "allowed_tools", "allowed_tools", "mode",
                                  json_field(choice->object, "mode"), "tools", allowed));
    fields reference;
    bool ok = field_list(choice, "tools", &list);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = field_item(choice, "tools", i, &reference) &&
             json_array_append_new(allowed, read_reference(&reference)) == 0;
    return ok;
}

static bool read_tool_choice(const fields *body, json_t *request)
{
    fields choice;
    if (!json_is_object(json_field(body->object, "tool_choice"))) {
        translation_copy(body, "tool_choice", request, "tool_choice");
        return true;
    }
    field_object(body, "tool_choice", &choice);
    if (json_is_text(json_field(choice.object, "type"), "allowed_tools"))
        return read_allowed_tools(&choice, request);
    return json_object_set_new(request, "tool_choice", read_reference(&choice)) == 0;
}

bool responses_read_tools(const fields *body, json_t *request, json_t *origins)
{
    return read_list(&(tool_list){request, origins, .repeats = false}, body) &&
           read_tool_choice(body, request);
}
