#include "deploy/baton/client/terminal.h"

#include <stdio.h>
#include <string.h>

void terminal_escape(buf *out, const char *text, size_t length, text_layout layout)
{
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i < length; i++) {
        unsigned char c = bytes[i];
        if (layout == TEXT_MANY_LINES && c == '\r')
            continue;
        bool is_layout = layout == TEXT_MANY_LINES && (c == '\n' || c == '\t');
        if (c == 0xc2 && i + 1 < length && bytes[i + 1] >= 0x80 && bytes[i + 1] <= 0x9f)
            buf_format(out, "\\x%02x", bytes[++i]); /* U+009B starts a sequence, as ESC [ does. */
        else if ((c < 0x20 || c == 0x7f) && !is_layout)
            buf_format(out, "\\x%02x", c);
        else
            buf_append_byte(out, (char)c);
    }
}

void terminal_print_error(const error *err)
{
    buf line = {0};
    terminal_escape(&line, err->message, strlen(err->message), TEXT_ONE_LINE);
    fprintf(stderr, "baton: %s\n", buf_text(&line));
    buf_free(&line);
}

bool terminal_flush(error *err)
{
    return (fflush(stdout) == 0 && !ferror(stdout)) || FAIL(err, "cannot write to standard output");
}
