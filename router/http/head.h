/* The request line and header fields of an HTTP/1.x request. Whatever a proxy might frame differently is
 * refused. No I/O. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/vec.h"

typedef struct {
    const char *name, *value;
} http_field;

/* A zeroed one is empty. Its strings point into `text`, and hold no control character but tab. */
typedef struct {
    buf text;
    const char *method, *path; /* NULL until the first line has parsed; the path has no query */
    VEC(http_field) fields;
    bool is_old; /* HTTP/1.0 */
    bool keep_alive, expects_continue;
    bool chunked;
    uint64_t body_bytes; /* 0 if chunked */
} http_head;

/* Parses `text`, whose lines each end in LF or CRLF. The error quotes nothing from it. */
bool http_head_parse(http_head *head, error *err);

/* The first field of that name, or NULL. */
const char *http_head_field(const http_head *head, const char *name);

/* Leaves it empty. */
void http_head_free(http_head *head);
