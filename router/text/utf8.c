#include "router/text/utf8.h"

static const char REPLACEMENT[] = "\xef\xbf\xbd";

/* 0 for a byte that starts no character. */
static int character_length(uint8_t lead)
{
    if (lead < 0x80)
        return 1;
    if (lead < 0xc2 || lead > 0xf4)
        return 0;
    return lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
}

/* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
static bool continues(const utf8_decoder *d, uint8_t byte)
{
    uint8_t lead = d->n_pending == 1 ? d->pending[0] : 0;
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= low && byte <= high;
}

void utf8_decode(utf8_decoder *d, const char *bytes, size_t length, buf *out)
{
    for (size_t i = 0; i < length; i++) {
        uint8_t byte = (uint8_t)bytes[i];
        if (d->n_pending && !continues(d, byte))
            utf8_finish(d, out);
        d->pending[d->n_pending++] = byte;
        int wanted = character_length(d->pending[0]);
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
        buf_append_text(out, REPLACEMENT);
    d->n_pending = 0;
}

void utf8_repair(const char *bytes, size_t length, buf *out)
{
    utf8_decoder d = {0};
    utf8_decode(&d, bytes, length, out);
    utf8_finish(&d, out);
}

size_t utf8_count_characters(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += ((uint8_t)text[i] & 0xc0) != 0x80;
    return count;
}
