#include "options/flag_value.h"

#include <jansson.h>
#include <math.h>
#include <strings.h>

#include "base/vec.h"

const char *flags_keep(char *text)
{
    static VEC(char *) kept;
    vec_push(&kept, text);
    return text;
}

const char *flag_shape(const flag *f)
{
    return f->type == FLAG_ON_OFF ? "on|off" : f->shape ? f->shape : "";
}

bool flag_next_word(const char **list, flag_word *out)
{
    const char *word = *list;
    if (!word || !*word)
        return false;
    int length = (int)strcspn(word, " "), n_name = (int)strcspn(word, " =");
    int value_at = n_name + (n_name < length);
    snprintf(out->name, sizeof out->name, "%.*s", n_name, word);
    snprintf(out->value, sizeof out->value, "%.*s", length - value_at, word + value_at);
    *list += length + (word[length] == ' ');
    return true;
}

static bool takes_auto(const flag *f)
{
    return starts_with(f->shape, "auto|");
}

/* Item `index` of "a|b|c", or NULL past the last. */
static const char *choice_at(const char *choices, int index, int *length)
{
    for (; index > 0; index--) {
        if (!(choices = strchr(choices, '|')))
            return NULL;
        choices++;
    }
    *length = (int)strcspn(choices, "|");
    return choices;
}

static bool parse_choice(const char *choices, const char *text, int *index, error *err)
{
    const char *choice;
    int length;
    for (*index = 0; (choice = choice_at(choices, *index, &length)); ++*index) {
        if (strncmp(text, choice, length) == 0 && !text[length])
            return true;
    }
    return FAIL(err, "expected one of %s, not \"%s\"", choices, text);
}

/* As in vLLM, 32k is 32,000 and 32K is 32,768. */
static double parse_count(const char *text, char **end)
{
    static const char SUFFIXES[] = "kKmM";
    static const double FACTORS[] = {1e3, 1 << 10, 1e6, 1 << 20};
    double count = strtod(text, end);
    const char *suffix = *end != text && **end ? strchr(SUFFIXES, **end) : NULL;
    if (!suffix)
        return (double)strtoll(text, end, 10);
    ++*end;
    return round(count * FACTORS[suffix - SUFFIXES]);
}

static bool parse_number(const flag *f, const char *text, double *value, error *err)
{
    *value = FLAG_AUTO;
    if (takes_auto(f) && strcmp(text, "auto") == 0)
        return true;
    bool whole = f->type == FLAG_INT;
    char *end;
    *value = whole ? parse_count(text, &end) : strtod(text, &end);
    if (end != text && !*end && *value >= f->min && *value <= f->max)
        return true;
    return FAIL(err, "expected %sa %snumber from %.10g to %.10g, not \"%s\"", takes_auto(f) ? "auto or " : "",
                whole ? "whole " : "", f->min, f->max, text);
}

static bool check_object(const char *text, error *err)
{
    json_error_t why;
    json_t *json = json_loads(text, 0, &why);
    bool ok = json_is_object(json) ||
              FAIL(err, "expected a JSON object%s%s", json ? "" : ": ", json ? "" : why.text);
    json_decref(json);
    return ok;
}

static const char *own_word_for(const flag *f, const char *text)
{
    flag_word word;
    for (const char *list = f->synonyms; flag_next_word(&list, &word);)
        if (strcasecmp(text, word.name) == 0)
            return flags_keep(xstrdup(word.value));
    return text;
}

bool flag_store(const flag *f, const char *text, void *settings, error *err)
{
    text = own_word_for(f, text);
    void *field = (char *)settings + f->offset;
    double number;
    int index;
    switch (f->type) {
    case FLAG_JSON:
        *(const char **)field = text;
        return check_object(text, err);
    case FLAG_TEXT:
        *(const char **)field = text;
        if (!*text)
            return FAIL(err, "the value is empty");
        if (f->is_valid && !f->is_valid(text))
            return FAIL(err, "expected %s, not \"%s\"", f->shape, text);
        return true;
    case FLAG_INT:
    case FLAG_REAL:
        if (!parse_number(f, text, &number, err))
            return false;
        if (f->type == FLAG_INT)
            *(int *)field = (int)number;
        else
            *(double *)field = number;
        return true;
    case FLAG_CHOICE:
        if (!parse_choice(f->shape, text, &index, err))
            return false;
        *(int *)field = index;
        return true;
    default:
        if (!parse_choice("on|off", text, &index, err))
            return false;
        *(bool *)field = index == 0;
        return true;
    }
}

bool flag_store_member(const flag *f, const char *path, const char *text, void *settings, error *err)
{
    const char **field = (const char **)((char *)settings + f->offset);
    json_t *whole = *field ? json_loads(*field, 0, NULL) : json_object(), *object = whole;
    for (size_t length; object && path[length = strcspn(path, ".")]; path += length + 1) {
        if (!json_is_object(json_object_getn(object, path, length)))
            json_object_setn_new(object, path, length, json_object());
        object = json_object_getn(object, path, length);
    }
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    bool ok = *path && json_object_set(object, path, value ? value : (value = json_string(text))) == 0;
    if (ok)
        *field = flags_keep(json_dumps(whole, JSON_COMPACT));
    json_decref(value);
    json_decref(whole);
    return ok || FAIL(err, "expected .KEY VALUE, both in UTF-8");
}

char *flag_format(const flag *f, const void *settings)
{
    const void *field = (const char *)settings + f->offset;
    switch (f->type) {
    case FLAG_JSON:
    case FLAG_TEXT: {
        const char *text = *(const char *const *)field;
        return text ? xformat("--%s=%s", f->name, text) : NULL;
    }
    case FLAG_INT:
    case FLAG_REAL: {
        double number = f->type == FLAG_INT ? *(const int *)field : *(const double *)field;
        return takes_auto(f) && number == FLAG_AUTO ? xformat("--%s=auto", f->name)
                                                    : xformat("--%s=%.10g", f->name, number);
    }
    case FLAG_CHOICE: {
        int length;
        const char *choice = choice_at(f->shape, *(const int *)field, &length);
        CHECK(choice);
        return xformat("--%s=%.*s", f->name, length, choice);
    }
    default:
        return xformat("--%s=%s", f->name, *(const bool *)field ? "on" : "off");
    }
}
