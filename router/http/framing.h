/* Takes a request's head, and then its body, off a connection's input, in whatever pieces they arrive. */
#pragma once

#include <event2/buffer.h>

#include "router/http/head.h"

enum { HTTP_MAX_HEAD_BYTES = 64 << 10 };

typedef enum { FRAME_INCOMPLETE, FRAME_COMPLETE, FRAME_MALFORMED, FRAME_TOO_LARGE } frame_status;

/* Appends to `text` up to the empty line that ends a head. Never FRAME_MALFORMED. */
frame_status frame_head(struct evbuffer *input, buf *text);

typedef enum { BODY_DATA, BODY_CHUNK_SIZE, BODY_CHUNK_END, BODY_TRAILER } body_part;

typedef struct {
    body_part part;
    bool chunked;
    uint64_t n_left; /* of the body or the chunk */
    size_t n_trailer_bytes;
} body_frame;

body_frame frame_body_start(const http_head *head);

/* Appends the body's bytes to `body`, which never grows past `max_bytes`. */
frame_status frame_body(body_frame *frame, struct evbuffer *input, size_t max_bytes, buf *body);
