#include "router/api/tools.h"

/* Adds the name in {"function": {"name": ...}} to the set. */
static bool read_name(const fields *reference, json_t *names)
{
    fields function;
    const json_t *name;
    if (!field_object(reference, "function", &function) || !field_required_string(&function, "name", &name))
        return false;
    json_object_set_new(names, json_string_value(name), json_false());
    return true;
}

static bool read_allowed_tools(const fields *choice, tool_plan *plan, json_t *names)
{
    fields allowed, reference;
    const json_t *list;
    if (!field_object(choice, "allowed_tools", &allowed) || !field_list(&allowed, "tools", &list))
        return false;
    const json_t *mode = json_field(allowed.object, "mode");
    if (json_is_text(mode, "required"))
        plan->policy = CALLS_REQUIRED;
    else if (mode && !json_is_text(mode, "auto"))
        return FIELD_FAIL(&allowed, "mode", "must be auto or required");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!field_item(&allowed, "tools", i, &reference) || !read_name(&reference, names))
            return false;
    return json_array_size(list) || FIELD_FAIL(&allowed, "tools", "must list at least one tool");
}

/* Leaves `names` empty if any tool may be called. */
static bool read_choice(const fields *request, tool_plan *plan, json_t *names)
{
    const json_t *given = json_field(request->object, "tool_choice");
    plan->policy = json_is_text(given, "none")       ? CALLS_NEVER
                   : json_is_text(given, "required") ? CALLS_REQUIRED
                                                     : CALLS_ALLOWED;
    if (!given || plan->policy != CALLS_ALLOWED || json_is_text(given, "auto"))
        return true;
    fields choice;
    if (!field_object(request, "tool_choice", &choice))
        return FIELD_FAIL(request, "tool_choice",
                          "must be none, auto, required or an object that names a tool");
    if (json_is_text(json_field(given, "type"), "allowed_tools"))
        return read_allowed_tools(&choice, plan, names);
    plan->policy = CALLS_REQUIRED;
    plan->single_call = true;
    return read_name(&choice, names);
}

/* Marks the tool's name as found. */
static bool read_tool(const fields *request, size_t index, json_t *names, tool_plan *plan)
{
    fields tool, function, parameters;
    callable_tool callable = {.index = index};
    if (!field_item(request, "tools", index, &tool) || !field_object(&tool, "function", &function) ||
        !field_required_string(&function, "name", &callable.name) ||
        !field_object(&function, "parameters", &parameters) ||
        !field_flag(&function, "strict", &callable.strict))
        return false;
    callable.parameters = parameters.object;
    const char *name = json_string_value(callable.name);
    bool named = json_object_get(names, name), excluded = json_object_size(names) && !named;
    plan->restricted |= excluded || callable.strict;
    if (named)
        json_object_set_new(names, name, json_true());
    if (!excluded)
        vec_push(&plan->callable, callable);
    return true;
}

static bool check_found(const fields *request, json_t *names)
{
    const char *name;
    json_t *found;
    json_object_foreach(names, name, found) if (json_is_false(found)) return FIELD_FAIL(
        request, "tool_choice", "names \"%.64s\", which is not in tools", name);
    return true;
}

bool tool_plan_read(const fields *request, tool_plan *out)
{
    size_t n_tools = json_array_size(json_field(request->object, "tools"));
    bool parallel = true;
    json_t *names = json_object();
    bool ok = field_flag(request, "parallel_tool_calls", &parallel) && read_choice(request, out, names);
    for (size_t i = 0; ok && i < n_tools; i++)
        ok = read_tool(request, i, names, out);
    ok = ok && check_found(request, names) &&
         (n_tools || out->policy != CALLS_REQUIRED ||
          FIELD_FAIL(request, "tool_choice", "needs a list of tools"));
    json_decref(names);
    out->has_tools = n_tools;
    out->single_call |= !parallel;
    if (!n_tools)
        out->policy = CALLS_NEVER;
    return ok;
}
