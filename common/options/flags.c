#include "options/flags.h"

#include <ctype.h>
#include <string.h>

#include "base/alloc.h"
#include "options/suggest.h"

enum { HELP_COLUMN = 34, HELP_WIDTH = 100, MAX_VARIABLE = 64 };

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static const char *shape_of(const flag *f)
{
    return f->type == FLAG_ON_OFF ? "on|off" : f->type == FLAG_SWITCH ? "" : f->shape;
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

static bool parse_number(const flag *f, const char *text, double *value, error *err)
{
    *value = FLAG_AUTO;
    if (takes_auto(f) && strcmp(text, "auto") == 0)
        return true;
    bool whole = f->type == FLAG_INT;
    char *end;
    *value = whole ? (double)strtoll(text, &end, 10) : strtod(text, &end);
    if (end != text && !*end && *value >= f->min && *value <= f->max)
        return true;
    return FAIL(err, "expected %sa %snumber from %.10g to %.10g, not \"%s\"", takes_auto(f) ? "auto or " : "",
                whole ? "whole " : "", f->min, f->max, text);
}

static bool store(const flag *f, const char *text, void *settings, error *err)
{
    void *field = (char *)settings + f->offset;
    double number;
    int index;
    switch (f->type) {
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

static bool read_variable(const flag *f, void *settings, error *err)
{
    char name[MAX_VARIABLE];
    snprintf(name, sizeof name, "BATON_%s", f->name);
    for (char *c = name; *c; c++)
        *c = *c == '-' ? '_' : (char)toupper(*c);
    const char *text = getenv(name);
    /* Kubernetes sets BATON_PORT=tcp://... in every pod of a namespace that has a service called baton. */
    if (!text || (!*text && !f->guards) || (f->type == FLAG_INT && starts_with(text, "tcp://")))
        return true;
    if (store(f, text, settings, err))
        return true;
    error_prefix(err, "%s", name);
    return false;
}

static const flag *find_flag(const command *c, const char *argument, error *err)
{
    size_t n_dashes = strspn(argument, "-");
    suggestion near = {.typed = argument + n_dashes, .length = strcspn(argument + n_dashes, "=")};
    for (const flag *f = c->flags; f < c->flags + c->n_flags; f++) {
        if (n_dashes == 2 && strncmp(f->name, near.typed, near.length) == 0 && !f->name[near.length])
            return f;
        suggestion_consider(&near, f->name);
    }
    int length = (int)(n_dashes + near.length);
    if (near.best)
        error_set(err, "unknown flag %.*s; did you mean --%s?", length, argument, near.best);
    else
        error_set(err, "unknown flag %.*s; see `%s --help`", length, argument, c->name);
    return NULL;
}

/* Reads the flag at argv[*at], and moves on to its value if that is the next argument. */
static bool read_flag(const command *c, int argc, char **argv, int *at, void *settings, error *err)
{
    const flag *f = find_flag(c, argv[*at], err);
    if (!f)
        return false;
    const char *text = strchr(argv[*at], '=');
    if (text)
        text++;
    else if (f->type == FLAG_SWITCH)
        text = "on";
    else if (*at + 1 < argc && !starts_with(argv[*at + 1], "--"))
        text = argv[++*at];
    else
        return FAIL(err, "--%s needs a value: %s", f->name, shape_of(f));
    if (store(f, text, settings, err))
        return true;
    error_prefix(err, "--%s", f->name);
    return false;
}

static bool read_operand(const command *c, const char *argument, void *settings, error *err)
{
    const char **field = (const char **)((char *)settings + c->operand_offset);
    if (!c->operand || *field)
        return FAIL(err, "unexpected argument \"%s\"; see `%s --help`", argument, c->name);
    *field = argument;
    return true;
}

static bool answer(const command *c, int argc, char **argv)
{
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            flags_print_help(c, stdout);
            return true;
        }
        if (strcmp(argv[i], "--version") == 0) {
            printf("%.*s %s\n", (int)strcspn(c->name, " "), c->name, BATON_VERSION);
            return true;
        }
    }
    return false;
}

flags_result flags_parse(const command *c, int argc, char **argv, void *settings, error *err)
{
    if (answer(c, argc, argv))
        return FLAGS_ANSWERED;
    bool ok = true, past_flags = false;
    for (const flag *f = c->flags; ok && f < c->flags + c->n_flags; f++) {
        CHECK(!f->fallback || store(f, f->fallback, settings, err));
        if (f->type != FLAG_SWITCH && flag_is_shown(f, c->audience))
            ok = read_variable(f, settings, err);
    }
    for (int i = 1; ok && i < argc; i++) {
        if (past_flags || argv[i][0] != '-' || !argv[i][1])
            ok = read_operand(c, argv[i], settings, err);
        else if (strcmp(argv[i], "--") == 0)
            past_flags = true;
        else
            ok = read_flag(c, argc, argv, &i, settings, err);
    }
    return ok ? FLAGS_RUN : FLAGS_INVALID;
}

char *flag_format(const flag *f, const void *settings)
{
    const void *field = (const char *)settings + f->offset;
    switch (f->type) {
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

bool flag_is_shown(const flag *f, unsigned audience)
{
    return !f->audiences || (f->audiences & audience);
}

/* Prints words in the help column of a line that holds `column` characters so far. */
static void print_wrapped(FILE *out, int column, const char *text)
{
    for (bool first = true; *text; first = false) {
        int length = (int)strcspn(text, " ");
        if (first ? column >= HELP_COLUMN : column + 1 + length > HELP_WIDTH) {
            fputc('\n', out);
            column = 0;
        }
        column += fprintf(out, "%*s %.*s", column < HELP_COLUMN ? HELP_COLUMN - column : 0, "", length, text);
        text += length + (text[length] == ' ');
    }
    fputc('\n', out);
}

void flags_print_help(const command *c, FILE *out)
{
    fprintf(out, "Usage: %s [FLAGS]%s%s\n\n%s\nFlags:\n", c->name, c->operand ? " " : "",
            c->operand ? c->operand : "", c->summary);
    for (const flag *f = c->flags; f < c->flags + c->n_flags; f++) {
        if (!flag_is_shown(f, c->audience))
            continue;
        char *text = f->fallback ? xformat("%s [%s]", f->help, f->fallback) : xstrdup(f->help);
        print_wrapped(out, fprintf(out, "  --%s %s", f->name, shape_of(f)), text);
        free(text);
    }
    print_wrapped(out, fprintf(out, "  --help, --version"), "Print this text, or the version");
    fputs("\nA flag that takes a value can also be set in the environment: --some-flag as BATON_SOME_FLAG.\n",
          out);
}
