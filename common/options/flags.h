/* Command lines described by a table, which also gives the defaults, the BATON_* variables and --help. */
#pragma once

#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "base/buf.h"
#include "base/error.h"

typedef enum {
    FLAG_TEXT,    /* const char *, never empty */
    FLAG_INT,     /* int */
    FLAG_REAL,    /* double */
    FLAG_CHOICE,  /* an enum whose constants are in the order of `shape`, as in "auto|always|never" */
    FLAG_ON_OFF,  /* bool */
    FLAG_SWITCH,  /* bool, set by the bare flag; it has no variable */
    FLAG_JSON,    /* const char *, the text of an object; --name.key value sets one member */
    FLAG_FOREIGN, /* another server's, which sets nothing: it is noted with `help`, or refused */
} flag_type;

/* What a number holds when it was given as "auto". */
enum { FLAG_AUTO = -1 };

typedef struct {
    const char *name;  /* "kv-tokens" is --kv-tokens and BATON_KV_TOKENS */
    const char *shape; /* the value in --help; a number whose shape starts with "auto|" also takes "auto" */
    flag_type type;
    size_t offset;        /* of the field in the settings */
    const char *fallback; /* as it would be typed; NULL leaves the field zero */
    const char *help;
    double min, max;
    bool (*is_valid)(const char *text); /* for text; may be NULL */
    unsigned audiences;                 /* a mask of the commands that show it; 0 for all */
    bool secret;                        /* belongs in the environment, not on a command line */
    bool guards;  /* without it anyone gets in, so an empty variable is an error instead of being unset */
    bool is_list; /* the words that follow its value are joined to it with commas */
    const char *topic; /* a heading in --help, for this flag and those after it */

    /* Lists of words, parted by spaces */
    const char *also;     /* other spellings: NAME, -SHORT, or NAME=VALUE for one that stands for a value */
    const char *synonyms; /* THEIRS=OURS, for values */
    const char *harmless; /* the values of a foreign flag that escape its `refusal` */
    const char *refusal;  /* what to do instead */
} flag;

typedef struct {
    const char *name;    /* "baton pull" */
    const char *summary; /* whole lines, for --help */
    const flag *flags;
    size_t n_flags;
    unsigned audience;
    const char *operand; /* names the one argument that is no flag; NULL if there is none */
    size_t operand_offset;
    const flag *unlisted; /* more flags, without help, defaults or variables */
    size_t n_unlisted;
    buf *notes; /* gets a line for each foreign flag that is passed over */
} command;

typedef enum { FLAGS_RUN, FLAGS_ANSWERED, FLAGS_INVALID } flags_result;

/* Fills zeroed `settings` from the defaults, then the environment, then argv[1...]; the last value wins.
 * Text points into those. FLAGS_ANSWERED: --help or --version was printed. */
flags_result flags_parse(const command *c, int argc, char **argv, void *settings, error *err);

/* "--name=value", which parses back to the field's value, or NULL for absent text. The caller frees it. */
char *flag_format(const flag *f, const void *settings);

/* Takes text that settings will point to, and keeps it until the process ends. */
const char *flags_keep(char *text);

bool flag_is_shown(const flag *f, unsigned audience);
void flags_print_help(const command *c, FILE *out);
