#include "base/buf.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "base/vec.h"

static char *extend(buf *b, size_t length)
{
    b->data = vec_grow(b->data, &b->capacity, b->length + length + 1, 1);
    b->length += length;
    b->data[b->length] = '\0';
    return b->data + b->length - length;
}

void buf_append(buf *b, const void *data, size_t length)
{
    char *end = extend(b, length);
    if (length)
        memcpy(end, data, length);
}

void buf_append_text(buf *b, const char *text)
{
    buf_append(b, text, strlen(text));
}

void buf_append_byte(buf *b, char byte)
{
    *extend(b, 1) = byte;
}

void buf_format(buf *b, const char *format, ...)
{
    char brief[256];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(brief, sizeof brief, format, args);
    va_end(args);
    CHECK(length >= 0);
    if ((size_t)length < sizeof brief) {
        buf_append(b, brief, length);
        return;
    }
    va_start(args, format);
    vsnprintf(extend(b, length), (size_t)length + 1, format, args);
    va_end(args);
}

void buf_truncate(buf *b, size_t length)
{
    CHECK(length <= b->length);
    b->length = length;
    if (b->data)
        b->data[length] = '\0';
}

void buf_drop_front(buf *b, size_t length)
{
    CHECK(length <= b->length);
    if (length)
        memmove(b->data, b->data + length, b->length - length);
    buf_truncate(b, b->length - length);
}

void buf_free(buf *b)
{
    free(b->data);
    *b = (buf){0};
}
