#include "base/utf8.h"

#include <string.h>

/* 0 for a byte that starts no character. */
static size_t character_length(uint8_t lead)
{
    if (lead < 0x80)
        return 1;
    if (lead < 0xc2 || lead > 0xf4)
        return 0;
    return lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
}

/* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
static bool may_follow(const uint8_t *start, size_t n_before, uint8_t byte)
{
    uint8_t lead = n_before == 1 ? start[0] : 0;
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= low && byte <= high;
}

/* The length of the character at `at`, or 0 if there is no whole one. */
static inline size_t read_character(text_span text, size_t at, int32_t *code)
{
    const uint8_t *bytes = (const uint8_t *)text.data + at;
    size_t length = character_length(bytes[0]);
    if (length > text.length - at)
        return 0;
    *code = length == 1 ? bytes[0] : bytes[0] & 0x7f >> length;
    for (size_t i = 1; i < length; i++) {
        if (!may_follow(bytes, i, bytes[i]))
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    return length;
}

size_t utf8_valid_length(text_span text)
{
    size_t at = 0;
    int32_t code;
    for (size_t length; at < text.length && (length = read_character(text, at, &code));)
        at += length;
    return at;
}

size_t utf8_mark_length(text_span text)
{
    return text.length >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

bool utf8_is_valid(text_span text)
{
    return utf8_valid_length(text) == text.length;
}

size_t utf8_whole_length(text_span text)
{
    if (!text.length)
        return 0;
    size_t last = text.length;
    utf8_previous(text, &last);
    return character_length(text.data[last]) > text.length - last ? last : text.length;
}

size_t utf8_count_characters(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += !utf8_continues(text[i]);
    return count;
}

int32_t utf8_next(text_span text, size_t *at)
{
    int32_t code;
    size_t length = read_character(text, *at, &code);
    *at += length ? length : 1;
    return length ? code : UTF8_REPLACEMENT;
}

int32_t utf8_previous(text_span text, size_t *at)
{
    do
        --*at;
    while (*at > 0 && utf8_continues(text.data[*at]));
    size_t start = *at;
    return utf8_next(text, &start);
}

size_t utf8_encode(int32_t code, char *out)
{
    static const uint8_t LEADS[] = {0, 0, 0xc0, 0xe0, 0xf0};
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(LEADS[length] | code);
    return length;
}

void utf8_append(buf *out, int32_t code)
{
    char bytes[UTF8_MAX_BYTES];
    buf_append(out, bytes, utf8_encode(code, bytes));
}

void utf8_decode(utf8_decoder *d, const char *bytes, size_t length, buf *out)
{
    for (size_t i = 0; i < length; i++) {
        uint8_t byte = (uint8_t)bytes[i];
        if (d->n_pending && !may_follow(d->pending, d->n_pending, byte))
            utf8_finish(d, out);
        d->pending[d->n_pending++] = byte;
        size_t wanted = character_length(d->pending[0]);
        if (!wanted) {
            utf8_finish(d, out);
        } else if (d->n_pending == wanted) {
            buf_append(out, d->pending, d->n_pending);
            d->n_pending = 0;
        }
    }
}

void utf8_finish(utf8_decoder *d, buf *out)
{
    if (d->n_pending)
        utf8_append(out, UTF8_REPLACEMENT);
    d->n_pending = 0;
}

void utf8_repair(const char *bytes, size_t length, buf *out)
{
    utf8_decoder d = {0};
    utf8_decode(&d, bytes, length, out);
    utf8_finish(&d, out);
}
