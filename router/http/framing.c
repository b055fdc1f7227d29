#include "router/http/framing.h"

#include <ctype.h>

#include "base/macros.h"

enum { MAX_CHUNK_LINE_BYTES = 1024, MAX_SIZE_DIGITS = 15 };

static void move(struct evbuffer *input, size_t length, buf *out)
{
    while (length) {
        size_t piece = MIN(length, MAX(evbuffer_get_contiguous_space(input), 1));
        buf_append(out, evbuffer_pullup(input, (ev_ssize_t)piece), piece);
        evbuffer_drain(input, piece);
        length -= piece;
    }
}

static bool ends_with(const buf *text, const char *end)
{
    size_t length = strlen(end);
    return text->length >= length && memcmp(text->data + text->length - length, end, length) == 0;
}

frame_status frame_head(struct evbuffer *input, buf *text)
{
    while (evbuffer_get_length(input)) {
        ev_ssize_t newline = evbuffer_search(input, "\n", 1, NULL).pos;
        size_t length = newline < 0 ? evbuffer_get_length(input) : (size_t)newline + 1;
        if (text->length + length > HTTP_MAX_HEAD_BYTES)
            return FRAME_TOO_LARGE;
        move(input, length, text);
        if (text->length <= 2 && ends_with(text, text->length == 1 ? "\n" : "\r\n"))
            buf_truncate(text, 0); /* Some clients end the previous body with one. */
        else if (ends_with(text, "\n\r\n") || ends_with(text, "\n\n"))
            return FRAME_COMPLETE;
    }
    return FRAME_INCOMPLETE;
}

body_frame frame_body_start(const http_head *head)
{
    return (body_frame){.part = head->chunked ? BODY_CHUNK_SIZE : BODY_DATA,
                        .chunked = head->chunked,
                        .n_left = head->body_bytes};
}

/* Only CRLF ends a line here: parsers that differ on a lone LF disagree on where a body ends. */
static frame_status take_line(struct evbuffer *input, char line[MAX_CHUNK_LINE_BYTES])
{
    ev_ssize_t newline = evbuffer_search(input, "\n", 1, NULL).pos;
    if (newline < 0)
        return evbuffer_get_length(input) < MAX_CHUNK_LINE_BYTES ? FRAME_INCOMPLETE : FRAME_MALFORMED;
    if (!newline || newline >= MAX_CHUNK_LINE_BYTES)
        return FRAME_MALFORMED;
    evbuffer_remove(input, line, newline + 1);
    line[newline] = '\0';
    if (strchr(line, '\r') != line + newline - 1)
        return FRAME_MALFORMED;
    line[newline - 1] = '\0';
    return FRAME_COMPLETE;
}

static bool read_chunk_size(const char *line, uint64_t *size)
{
    size_t n_digits = 0;
    while (isxdigit((unsigned char)line[n_digits]))
        n_digits++;
    char next = line[n_digits + strspn(line + n_digits, " \t")];
    *size = strtoull(line, NULL, 16);
    return n_digits && n_digits <= MAX_SIZE_DIGITS && (!next || next == ';');
}

static frame_status read_chunk_line(body_frame *frame, const char *line)
{
    if (frame->part == BODY_CHUNK_END) {
        frame->part = BODY_CHUNK_SIZE;
        return *line ? FRAME_MALFORMED : FRAME_INCOMPLETE;
    }
    if (frame->part == BODY_CHUNK_SIZE) {
        bool valid = read_chunk_size(line, &frame->n_left);
        frame->part = frame->n_left ? BODY_DATA : BODY_TRAILER;
        return valid ? FRAME_INCOMPLETE : FRAME_MALFORMED;
    }
    frame->n_trailer_bytes += strlen(line);
    if (frame->n_trailer_bytes > HTTP_MAX_HEAD_BYTES)
        return FRAME_MALFORMED;
    return *line ? FRAME_INCOMPLETE : FRAME_COMPLETE;
}

frame_status frame_body(body_frame *frame, struct evbuffer *input, size_t max_bytes, buf *body)
{
    for (;;) {
        if (frame->part == BODY_DATA) {
            if (frame->n_left > max_bytes - body->length)
                return FRAME_TOO_LARGE;
            size_t length = MIN(frame->n_left, evbuffer_get_length(input));
            move(input, length, body);
            frame->n_left -= length;
            if (frame->n_left || !frame->chunked)
                return frame->n_left ? FRAME_INCOMPLETE : FRAME_COMPLETE;
            frame->part = BODY_CHUNK_END;
        }
        char line[MAX_CHUNK_LINE_BYTES];
        frame_status status = take_line(input, line);
        if (status != FRAME_COMPLETE || (status = read_chunk_line(frame, line)) != FRAME_INCOMPLETE)
            return status;
    }
}
