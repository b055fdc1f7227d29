#include "deploy/baton/client/sse.h"

#include <string.h>

static bool dispatch(sse_reader *reader, error *err)
{
    buf *data = &reader->data;
    if (!data->length)
        return true;
    buf_truncate(data, data->length - 1);
    bool ok = reader->on_event(reader->context, data->data, data->length, err);
    buf_truncate(data, 0);
    return ok;
}

static bool end_line(sse_reader *reader, error *err)
{
    buf *line = &reader->line;
    if (!line->length)
        return dispatch(reader, err);
    if (strncmp(line->data, "data:", 5) == 0) {
        size_t start = 5 + (line->data[5] == ' ');
        buf_append(&reader->data, line->data + start, line->length - start);
        buf_append_byte(&reader->data, '\n');
    }
    buf_truncate(line, 0);
    return true;
}

bool sse_feed(sse_reader *reader, const char *bytes, size_t length, error *err)
{
    for (size_t at = 0; at < length;) {
        size_t end = at;
        while (end < length && bytes[end] != '\n' && bytes[end] != '\r')
            end++;
        if (reader->data.length + reader->line.length + (end - at) > SSE_MAX_EVENT_BYTES)
            return FAIL(err, "an event is larger than %d bytes", SSE_MAX_EVENT_BYTES);
        buf_append(&reader->line, bytes + at, end - at);
        bool completes_crlf = reader->after_return && end == at && bytes[end] == '\n';
        reader->after_return = end < length && bytes[end] == '\r';
        if (end < length && !completes_crlf && !end_line(reader, err))
            return false;
        at = end + 1;
    }
    return true;
}

void sse_free(sse_reader *reader)
{
    buf_free(&reader->line);
    buf_free(&reader->data);
}
