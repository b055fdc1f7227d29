#include "router/api/variables.h"

#include "base/macros.h"
#include "router/api/kimi_tools.h"

/* DeepSeek's templates know the first, and Qwen's and GLM's the second. */
static const char *const SWITCHES[] = {"thinking", "enable_thinking"};

static bool check_tools(const fields *request)
{
    const json_t *tools, *name;
    if (!field_list(request, "tools", &tools))
        return false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        fields tool, function;
        if (!field_item(request, "tools", i, &tool) || !field_object(&tool, "function", &function) ||
            !field_required_string(&function, "name", &name))
            return false;
    }
    return true;
}

static const json_t *wanted_effort(const json_t *request)
{
    const json_t *effort = json_field(request, "reasoning_effort");
    return effort ? effort : json_field(json_field(request, "reasoning"), "effort");
}

/* JSON's true or false if the request switches thinking in any of the ways that clients do, else NULL. */
static const json_t *wanted_thinking(const json_t *request)
{
    const json_t *const places[] = {json_field(request, "chat_template_kwargs"), request};
    for (size_t place = 0; place < COUNT_OF(places); place++)
        for (size_t i = 0; i < COUNT_OF(SWITCHES); i++)
            if (json_is_boolean(json_field(places[place], SWITCHES[i])))
                return json_field(places[place], SWITCHES[i]);
    const json_t *type = json_field(json_field(request, "thinking"), "type"),
                 *effort = wanted_effort(request);
    const json_t *enabled = json_field(json_field(request, "reasoning"), "enabled");
    if (type)
        return json_boolean(!json_is_text(type, "disabled"));
    if (json_is_boolean(enabled))
        return enabled;
    return effort ? json_boolean(!json_is_text(effort, "none")) : NULL;
}

static void set_switches(const json_t *wanted, json_t *variables)
{
    for (size_t i = 0; wanted && i < COUNT_OF(SWITCHES); i++)
        if (!json_field(variables, SWITCHES[i]))
            json_object_set(variables, SWITCHES[i], (json_t *)wanted);
}

static void switch_thinking(const chat_traits *traits, const json_t *request, json_t *variables)
{
    const json_t *effort = wanted_effort(request);
    const json_t *wanted = wanted_thinking(request);
    set_switches(wanted, variables);
    /* Templates that grade the effort refuse this grade. */
    if (json_is_text(effort, "none"))
        json_object_del(variables, "reasoning_effort");
    else if (effort)
        json_object_set_new(variables, "reasoning_effort",
                            json_string(chat_traits_nearest_effort(traits, json_string_value(effort))));
    /* Harmony has no switch. */
    if (traits->has_channels && json_is_false(wanted) && !json_field(variables, "reasoning_effort"))
        json_object_set_new(variables, "reasoning_effort", json_string("low"));
}

/* Either name of the switch stands for both, as in a request. */
static void add_defaults(const json_t *defaults, json_t *variables)
{
    json_t *copy = json_deep_copy(defaults);
    json_object_update_missing(variables, copy);
    set_switches(wanted_thinking(copy), variables);
    json_decref(copy);
}

/* The request's own fields win over chat_template_kwargs, and those over the server's defaults. */
json_t *variables_read(const served_model *m, const fields *request, bool continues)
{
    static const char *const PASSED[] = {"tools", "documents", "add_generation_prompt"};
    fields extra, reasoning;
    const json_t *unused;
    bool opens_turn = false;
    if (!field_object(request, "chat_template_kwargs", &extra) || !check_tools(request) ||
        !field_list(request, "documents", &unused) || !field_string(request, "reasoning_effort", &unused) ||
        !field_object(request, "reasoning", &reasoning) || !field_string(&reasoning, "effort", &unused) ||
        !field_flag(request, "add_generation_prompt", &opens_turn))
        return NULL;
    if (continues && opens_turn) {
        field_fail(request, "continue_final_message", "cannot go with add_generation_prompt");
        return NULL;
    }
    /* transformers always defines these three. */
    json_t *variables = json_pack("{sn,sn,sb}", "tools", "documents", "add_generation_prompt", !continues);
    if (extra.object)
        json_object_update(variables, (json_t *)extra.object);
    for (size_t i = 0; i < COUNT_OF(PASSED); i++) {
        const json_t *value = json_field(request->object, PASSED[i]);
        if (value && (!json_is_array(value) || json_array_size(value)))
            json_object_set(variables, PASSED[i], (json_t *)value);
    }
    switch_thinking(&m->traits, request->object, variables);
    if (m->template_defaults)
        add_defaults(m->template_defaults, variables);
    if (m->tools_writer)
        kimi_tools_add(m->tools_writer, variables);
    return variables;
}
