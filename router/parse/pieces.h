/* What a reply says, in order. */
#pragma once

#include "base/buf.h"
#include "base/vec.h"

typedef enum {
    PIECE_REASONING,
    PIECE_CONTENT,
    PIECE_CALL_START, /* its text is the tool's name */
    PIECE_CALL_ARGUMENTS,
    PIECE_CALL_END, /* has no text */
} piece_kind;

typedef struct {
    piece_kind kind;
    size_t offset, length; /* in the list's `text` */
} piece;

/* A zeroed one is empty. */
typedef struct {
    VEC(piece) list;
    buf text;
} pieces;

/* Joins running text to a last piece of the same kind, and adds no empty one. */
void pieces_add(pieces *p, piece_kind kind, const char *text, size_t length);
void pieces_clear(pieces *p);
void pieces_free(pieces *p);
