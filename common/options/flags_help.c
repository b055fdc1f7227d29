#include "options/flag_value.h"

enum { HELP_COLUMN = 34, HELP_WIDTH = 100 };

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

static void print_flag(FILE *out, const flag *f)
{
    buf text = {0};
    buf_append_text(&text, f->help);
    if (f->fallback)
        buf_format(&text, " [%s]", f->fallback);
    flag_word word;
    const char *lead = ". Also";
    for (const char *list = f->also; flag_next_word(&list, &word); lead = ",")
        buf_format(&text, "%s %s%s", lead, *word.name == '-' ? "" : "--", word.name);
    print_wrapped(out, fprintf(out, "  --%s %s", f->name, flag_shape(f)), buf_text(&text));
    buf_free(&text);
}

void flags_print_help(const command *c, FILE *out)
{
    fprintf(out, "Usage: %s [FLAGS]%s%s\n\n%s", c->name, c->operand ? " " : "", c->operand ? c->operand : "",
            c->summary);
    const char *heading = "Flags";
    for (const flag *f = c->flags; f < c->flags + c->n_flags; f++) {
        if (f->topic)
            heading = f->topic;
        if (!flag_is_shown(f, c->audience))
            continue;
        if (heading)
            fprintf(out, "\n%s:\n", heading);
        heading = NULL;
        print_flag(out, f);
    }
    print_wrapped(out, fprintf(out, "  --help, --version"), "Print this text, or the version");
    fputs("\nA flag that takes a value can also be set in the environment: --some-flag as BATON_SOME_FLAG.\n",
          out);
}
