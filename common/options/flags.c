#include "options/flags.h"

#include <ctype.h>

#include "base/alloc.h"
#include "options/flag_value.h"
#include "options/suggest.h"

enum { MAX_VARIABLE = 64, MAX_TYPED = 256 };

typedef struct {
    const command *command;
    char **argv;
    int argc, at;
    void *settings;
} command_line;

/* A flag as it was typed: --NAME[.MEMBER][=VALUE]. */
typedef struct {
    char name[MAX_TYPED]; /* with its dashes */
    const char *member, *value;
    const flag *flag;
    flag_word spelling; /* the one that it matched */
    bool negated;       /* --no-NAME, of a foreign switch */
} typed_flag;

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
    if (flag_store(f, text, settings, err))
        return true;
    error_prefix(err, "%s", name);
    return false;
}

static bool is_spelt(const typed_flag *t, const char *prefix, const char *name)
{
    prefix = *name == '-' ? "" : prefix;
    return starts_with(t->name, prefix) && strcmp(t->name + strlen(prefix), name) == 0;
}

static bool match(typed_flag *t, const flag *f, suggestion *near)
{
    t->flag = f;
    t->spelling = (flag_word){0};
    snprintf(t->spelling.name, sizeof t->spelling.name, "%s", f->name);
    const char *others = f->also;
    do {
        t->negated = f->type == FLAG_FOREIGN && !f->shape && is_spelt(t, "--no-", t->spelling.name);
        if (t->negated || is_spelt(t, "--", t->spelling.name))
            return true;
        if (*t->spelling.name != '-')
            suggestion_consider(near, t->spelling.name);
        if (near->best == t->spelling.name)
            near->best = flags_keep(xstrdup(near->best));
    } while (flag_next_word(&others, &t->spelling));
    return false;
}

static bool find_flag(const command *c, const char *argument, typed_flag *t, error *err)
{
    size_t length = strcspn(argument, "="), n_name = strcspn(argument, ".=");
    snprintf(t->name, sizeof t->name, "%.*s", (int)length, argument);
    t->value = argument[length] ? argument + length + 1 : NULL;
    if (n_name < strlen(t->name)) {
        t->name[n_name] = '\0';
        t->member = t->name + n_name + 1;
    }
    for (char *underscore; (underscore = strchr(t->name, '_'));)
        *underscore = '-';
    const char *bare = t->name + strspn(t->name, "-");
    suggestion near = {.typed = bare, .length = strlen(bare)};
    for (size_t i = 0; i < c->n_flags + c->n_unlisted; i++)
        if (match(t, i < c->n_flags ? &c->flags[i] : &c->unlisted[i - c->n_flags], &near))
            return true;
    if (near.best)
        return FAIL(err, "unknown flag %s; did you mean --%s?", t->name, near.best);
    return FAIL(err, "unknown flag %s; see `%s --help`", t->name, c->name);
}

static bool next_is_word(const command_line *line)
{
    return line->at + 1 < line->argc && line->argv[line->at + 1][0] != '-';
}

static bool take_value(command_line *line, typed_flag *t, error *err)
{
    const flag *f = t->flag;
    if (*t->spelling.value) {
        bool is_bare = !t->value;
        t->value = flags_keep(xstrdup(t->spelling.value));
        return is_bare || FAIL(err, "%s takes no value", t->name);
    }
    if (t->value)
        return true;
    if (!*flag_shape(f) || (f->type == FLAG_ON_OFF && !next_is_word(line)))
        t->value = "on";
    else if (line->at + 1 < line->argc && !starts_with(line->argv[line->at + 1], "--"))
        t->value = line->argv[++line->at];
    else
        return FAIL(err, "%s needs a value: %s", t->name, flag_shape(f));
    while (f->is_list && next_is_word(line))
        t->value = flags_keep(xformat("%s,%s", t->value, line->argv[++line->at]));
    return true;
}

static bool judge_foreign(const command *c, const typed_flag *t, error *err)
{
    const flag *f = t->flag;
    bool harmless = !f->refusal || t->negated;
    flag_word word;
    for (const char *list = f->harmless; !harmless && flag_next_word(&list, &word);)
        harmless = !t->member && strcmp(t->value, word.name) == 0;
    if (!harmless)
        return FAIL(err, "%s", f->refusal);
    buf_format(c->notes, "%s is not needed: %s\n", t->name,
               f->help ? f->help : "it asks for what Baton does anyway");
    return true;
}

static bool apply(const command_line *line, const typed_flag *t, error *err)
{
    if (t->flag->type == FLAG_FOREIGN)
        return judge_foreign(line->command, t, err);
    if (!t->member)
        return flag_store(t->flag, t->value, line->settings, err);
    return t->flag->type == FLAG_JSON ? flag_store_member(t->flag, t->member, t->value, line->settings, err)
                                      : FAIL(err, "its value has no members");
}

static const char **operand_of(const command_line *line)
{
    const char **field = (const char **)((char *)line->settings + line->command->operand_offset);
    return line->command->operand && !*field ? field : NULL;
}

/* Reads the flag at argv[at], and moves on to its value if that is the next argument. */
static bool read_flag(command_line *line, error *err)
{
    typed_flag t = {0};
    if (!find_flag(line->command, line->argv[line->at], &t, err) || !take_value(line, &t, err))
        return false;
    if (t.flag->secret && next_is_word(line) && !operand_of(line)) /* A second secret must not be echoed. */
        return FAIL(err, "%s takes one value; see `%s --help`", t.name, line->command->name);
    if (apply(line, &t, err))
        return true;
    error_prefix(err, "%s", t.name);
    return false;
}

static bool read_operand(const command_line *line, error *err)
{
    const char **field = operand_of(line), *argument = line->argv[line->at];
    if (!field)
        return FAIL(err, "unexpected argument \"%s\"; see `%s --help`", argument, line->command->name);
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
        CHECK(!f->fallback || flag_store(f, f->fallback, settings, err));
        if (f->type != FLAG_SWITCH && flag_is_shown(f, c->audience))
            ok = read_variable(f, settings, err);
    }
    command_line line = {.command = c, .argc = argc, .argv = argv, .settings = settings};
    for (line.at = 1; ok && line.at < argc; line.at++) {
        const char *argument = argv[line.at];
        if (past_flags || argument[0] != '-' || !argument[1])
            ok = read_operand(&line, err);
        else if (strcmp(argument, "--") == 0)
            past_flags = true;
        else
            ok = read_flag(&line, err);
    }
    return ok ? FLAGS_RUN : FLAGS_INVALID;
}

bool flag_is_shown(const flag *f, unsigned audience)
{
    return !f->audiences || (f->audiences & audience);
}
