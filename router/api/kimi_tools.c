#include "router/api/kimi_tools.h"

#include <stdlib.h>
#include <string.h>

#include "router/api/json_cost.h"

#define VARIABLE "tools_ts_str"

/* clang-format off */

/* It is in Jinja because the format shows values as Python prints them. `s` is a schema, and `pad` an indent. */

/* Of the keywords that could each decide what a schema is, the first. */
#define KIND \
    "{% macro kind(s) %}" \
        "{% if s is boolean or s == {} %}{{ 'null' if s is false else 'any' }}" \
        "{% elif s is not mapping %}{{ raise_exception('no schema') }}" \
        "{% else %}" \
            "{% set keyword = ['$ref', 'anyOf', 'enum', 'type'] | select('in', s) | first %}" \
            "{% if not keyword %}{{ raise_exception('no type') }}" \
            "{% elif keyword != 'type' %}{{ keyword }}" \
            "{% else %}{{ s.type if s.type is string else 'types' }}{% endif %}" \
        "{% endif %}" \
    "{% endmacro %}"

#define CHECK_ENUM \
    "{% macro check_enum(s) %}" \
        "{% set types = [s.type] if s.type is string else s.type %}" \
        "{% if types | length != 1 and (types | length != 2 or 'null' not in types) %}" \
            "{{ raise_exception('several types') }}" \
        "{% endif %}" \
        "{% for v in s.enum if v is not none %}" \
            "{% set fits = {'string': v is string, 'number': v is number, 'boolean': v is boolean," \
                           "'integer': v is integer or v is boolean} %}" \
            "{% for t in types if not fits.get(t, true) %}{{ raise_exception('another type') }}{% endfor %}" \
        "{% endfor %}" \
    "{% endmacro %}"

/* Collects the definitions in `seen`. A reference may name only one that came before it. */
#define VISIT \
    "{% macro visit(s, k) %}" \
        "{% if k == 'object' %}" \
            "{% if s.get('$defs') %}" \
                "{% set seen.defs = dict(seen.defs | items | list + s['$defs'] | items | list) %}" \
            "{% endif %}" \
            "{% set others = [s.additionalProperties] if s.additionalProperties is mapping else [] %}" \
            "{% for t in others + s.get('properties', {}).values() | list %}{{ visit(t, kind(t)) }}{% endfor %}" \
        "{% elif k == 'array' and s.get('items') %}{{ visit(s['items'], kind(s['items'])) }}" \
        "{% elif k == 'anyOf' %}{% for t in s.anyOf %}{{ visit(t, kind(t)) }}{% endfor %}" \
        "{% elif k == 'enum' and 'type' in s %}{{ check_enum(s) }}" \
        "{% elif k == '$ref' %}" \
            "{% if s[k] == '#' %}{% set seen.recurs = true %}" \
            "{% elif not s[k].startswith('#/$defs/') or seen.defs.get(s[k].split('/')[-1]) is not mapping %}" \
                "{{ raise_exception('no such definition') }}" \
            "{% endif %}" \
        "{% endif %}" \
    "{% endmacro %}"

#define COMMENTS \
    "{% macro comment(text, pad) %}" \
        "{% for line in text.split('\\n') if text %}{{ pad ~ '// ' ~ line if line }}{{ '\\n' }}{% endfor %}" \
    "{% endmacro %}" \
    "{% macro notes(s, pad) %}" \
        "{{ comment(s.description or '', pad) }}" \
        "{% set shown = {'string': ['maxLength', 'minLength', 'pattern'], 'array': ['maxItems', 'minItems']," \
                        "'number': ['maximum', 'minimum'], 'integer': ['maximum', 'minimum']} %}" \
        "{% for key in shown.get(kind(s), []) if key in s %}" \
            "{{ pad ~ '// ' if loop.first else ', ' }}{{ key }}: {{ s[key] }}{{ '\\n' if loop.last }}" \
        "{% endfor %}" \
    "{% endmacro %}"

/* The properties that `names` lists, and then the others' type. */
#define FIELDS \
    "{% macro fields(s, names, others, pad) %}" \
        "{{ '{' }}{% for name in names %}" \
            "{% set t = s.properties[name] %}" \
            "{{ '\\n' if loop.first else ',\\n' }}{{ notes(t, pad ~ '  ') }}" \
            "{% if t.default is defined and t.default is not none %}" \
                "{{ pad }}  // Default: {{ t.default if t.default is number else t.default | tojson }}{{ '\\n' }}" \
            "{% endif %}" \
            "{{ pad }}  {{ name }}{{ '?' if name not in s.get('required', []) }}: {{ type(t, pad ~ '  ') }}" \
        "{% endfor %}" \
        "{% if others is not none %}" \
            "{{ ',' if names }}{{ '\\n' ~ pad }}  [k: string]: " \
            "{{ 'never' if others is false else type(others, pad ~ '  ') }}" \
        "{% endif %}" \
        "{{ '\\n' ~ pad if names or others is not none }}{{ '}' }}" \
    "{% endmacro %}" \
    "{% macro object(s, pad) %}" \
        "{% set names, needed = s.get('properties', {}) | list, s.get('required', []) %}" \
        "{{ fields(s, names | select('in', needed) | list + names | reject('in', needed) | list," \
                  "s.get('additionalProperties'), pad) }}" \
    "{% endmacro %}"

#define TYPE \
    "{% macro type(s, pad) %}" \
        "{% set k = kind(s) %}" \
        "{% if k == 'object' %}{{ object(s, pad) }}" \
        "{% elif k == 'array' %}" \
            "{% set item = s.get('items') or {} %}{% set said = notes(item, pad ~ '  ') %}" \
            "Array<{{ '\\n' ~ said ~ pad ~ '  ' ~ type(item, pad ~ '  ') ~ '\\n' ~ pad if said else type(item, pad) }}>" \
        "{% elif k == 'anyOf' %}{% for t in s.anyOf %}{{ ' | ' if not loop.first }}{{ type(t, pad) }}{% endfor %}" \
        "{% elif k == 'enum' %}" \
            "{% for v in s.enum %}{{ ' | ' if not loop.first }}{{ '\"' ~ v ~ '\"' if v is string else v }}{% endfor %}" \
        "{% elif k == 'types' %}" \
            "{% set names = {'string': 'string', 'number': 'number', 'integer': 'number', 'boolean': 'boolean'," \
                            "'null': 'null', 'object': '{}', 'array': 'Array<any>'} %}" \
            "{% for t in s.type %}{{ ' | ' if not loop.first }}{{ names.get(t) or raise_exception('no type') }}{% endfor %}" \
        "{% elif k == '$ref' %}{{ 'parameters' if s[k] == '#' else s[k].split('/')[-1] }}" \
        "{% else %}{{ 'number' if k == 'integer' else k }}{% endif %}" \
    "{% endmacro %}"

#define FUNCTIONS \
    "{{ '# Tools\\n\\n## functions\\nnamespace functions {\\n' }}" \
    "{% for f in tools | map(attribute='function') %}" \
        "{% set s = f.parameters or {} %}{% set seen.defs = {} %}{% set seen.recurs = false %}" \
        "{{ visit(s, 'object') }}{% set recurs = seen.recurs %}" \
        "{{ 'interface parameters ' ~ fields(s, s.get('properties', {}) | list, none, '') ~ '\\n' if recurs }}" \
        "{% for name, t in seen.defs.items() %}" \
            "{{ visit(t, kind(t)) }}{{ comment(t.get('description') or '', '') }}" \
            "interface {{ name }} {{ type(t, '') }}{{ '\\n' }}" \
        "{% endfor %}" \
        "{{ comment(f.description or '', '') }}" \
        "type {{ f.name }} = (_: {{ 'parameters' if recurs else object(s, '') }}) => any;{{ '\\n' }}" \
    "{% endfor %}" \
    "{{ '}\\n' }}"

static const char WRITER[] = "{% set seen = namespace() %}" KIND CHECK_ENUM VISIT COMMENTS FIELDS TYPE FUNCTIONS;

/* clang-format on */

chat_template *kimi_tools_writer(const chat_template *chat)
{
    const char *source = chat ? chat_template_source(chat) : NULL;
    return source && strstr(source, VARIABLE) ? chat_template_create(WRITER, NULL) : NULL;
}

/* NULL if the request's budget ends first. */
static json_t *with_sorted_keys(const json_t *value)
{
    char *text = json_dumps(value, JSON_SORT_KEYS | JSON_COMPACT);
    json_t *sorted = text ? json_load_charged(text, strlen(text), JSON_ALLOW_NUL, &(json_error_t){0}) : NULL;
    free(text);
    return sorted;
}

void kimi_tools_add(const chat_template *writer, json_t *variables)
{
    const json_t *given = json_object_get(variables, "tools");
    json_t *tools = json_array_size(given) ? with_sorted_keys(given) : NULL;
    if (!tools)
        return;
    json_object_set_new(variables, "tools", tools);
    buf text = {0};
    if (chat_template_render(writer, variables, &text, &(error){0}))
        json_object_set_new(variables, VARIABLE, json_stringn(buf_text(&text), text.length));
    buf_free(&text);
}
