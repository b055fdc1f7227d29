/* Splits a template into tokens. Comments, raw blocks and white-space control end here. */
#pragma once

#include "router/template/value.h"

typedef enum {
    LEXEME_TEXT,
    LEXEME_NAME,
    LEXEME_SYMBOL, /* Operators, and the delimiters "{{", "}}", "{%" and "%}". */
    LEXEME_STRING,
    LEXEME_NUMBER,
    LEXEME_END,
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int line;
    value content;
    const struct lexeme *next; /* LEXEME_END is its own successor. */
} lexeme;

/* The lexemes do not point into `source`. */
const lexeme *lexer_split(runtime *rt, value source);
