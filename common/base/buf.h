/* A growable run of bytes. A zeroed one is empty; once appended to, a NUL follows the last byte. */
#pragma once

#include <stddef.h>

typedef struct {
    char *data;
    size_t length, capacity;
} buf;

void buf_append(buf *b, const void *data, size_t length);
void buf_append_text(buf *b, const char *text);
void buf_append_byte(buf *b, char byte);
void buf_format(buf *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buf_truncate(buf *b, size_t length);
void buf_drop_front(buf *b, size_t length);
void buf_free(buf *b);

/* Never NULL, unlike `data`. */
static inline const char *buf_text(const buf *b)
{
    return b->data ? b->data : "";
}
