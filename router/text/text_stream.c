#include "router/text/text_stream.h"

#include <string.h>

#include "base/alloc.h"
#include "base/error.h"
#include "base/macros.h"

/* One step of Knuth, Morris and Pratt's search. */
static uint16_t advance(const stop_string *stop, uint16_t n_matched, char byte)
{
    while (n_matched && (n_matched == stop->length || stop->text[n_matched] != byte))
        n_matched = stop->borders[n_matched - 1];
    return n_matched + (stop->text[n_matched] == byte);
}

void stop_set_add(stop_set *set, const char *text, size_t length)
{
    CHECK(set->count < MAX_STOP_STRINGS && length >= 1 && length <= MAX_STOP_BYTES);
    stop_string *stop = &set->items[set->count++];
    *stop = (stop_string){xmemdup(text, length), xcalloc(length, sizeof *stop->borders), length};
    for (size_t i = 1; i < length; i++)
        stop->borders[i] = advance(stop, stop->borders[i - 1], text[i]);
}

void stop_set_free(stop_set *set)
{
    for (size_t i = 0; i < set->count; i++) {
        free(set->items[i].text);
        free(set->items[i].borders);
    }
    set->count = 0;
}

/* The longest stop string that ends with this byte, or NULL. */
static const stop_string *match_byte(text_stream *s, char byte)
{
    const stop_string *longest = NULL;
    for (size_t i = 0; i < s->stops->count; i++) {
        const stop_string *stop = &s->stops->items[i];
        s->n_matched[i] = advance(stop, s->n_matched[i], byte);
        if (s->n_matched[i] == stop->length && (!longest || stop->length > longest->length))
            longest = stop;
    }
    return longest;
}

static void release(text_stream *s, size_t length, buf *out)
{
    buf_append(out, s->held.data, length);
    buf_drop_front(&s->held, length);
}

/* Searches what was decoded from `start` on. */
static bool search(text_stream *s, size_t start, bool may_stop, buf *out)
{
    s->n_bytes += s->held.length - start;
    s->n_characters += utf8_count_characters(buf_text(&s->held) + start, s->held.length - start);
    for (size_t i = start; i < s->held.length; i++) {
        const stop_string *found = match_byte(s, s->held.data[i]);
        if (found && may_stop) {
            release(s, i + 1 - (s->stops->kept ? 0 : found->length), out);
            s->stopped_by = found;
            return true;
        }
    }
    size_t uncertain = 0;
    for (size_t i = 0; i < s->stops->count && !s->stops->kept; i++)
        uncertain = MAX(uncertain, s->n_matched[i]);
    release(s, s->held.length - uncertain, out);
    return false;
}

bool text_stream_push(text_stream *s, const char *bytes, size_t length, bool may_stop, buf *out)
{
    size_t start = s->held.length;
    utf8_decode(&s->decoder, bytes, length, &s->held);
    return search(s, start, may_stop, out);
}

void text_stream_restart(text_stream *s, buf *out)
{
    release(s, s->held.length, out);
    memset(s->n_matched, 0, s->stops->count * sizeof *s->n_matched);
}

bool text_stream_finish(text_stream *s, bool may_stop, buf *out)
{
    size_t start = s->held.length;
    utf8_finish(&s->decoder, &s->held);
    if (search(s, start, may_stop, out))
        return true;
    release(s, s->held.length, out);
    return false;
}

void text_stream_free(text_stream *s)
{
    buf_free(&s->held);
}
