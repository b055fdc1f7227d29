#include "router/parse/pieces.h"

#include <stdbool.h>

void pieces_add(pieces *p, piece_kind kind, const char *text, size_t length)
{
    bool running = kind != PIECE_CALL_START && kind != PIECE_CALL_END;
    if (running && !length)
        return;
    if (running && p->list.count && p->list.items[p->list.count - 1].kind == kind)
        p->list.items[p->list.count - 1].length += length;
    else
        vec_push(&p->list, (piece){kind, p->text.length, length});
    buf_append(&p->text, text, length);
}

void pieces_clear(pieces *p)
{
    p->list.count = 0;
    buf_truncate(&p->text, 0);
}

void pieces_free(pieces *p)
{
    vec_free(&p->list);
    buf_free(&p->text);
}
