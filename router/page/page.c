#include "router/page/page.h"

#include <string.h>

#include "router/page/files.h"

/* Trusted Types makes the browser refuse any string that a script offers as HTML. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

static const page_file *find_file(const char *path)
{
    static const char FOLDER[] = "/page/";
    bool is_root = strcmp(path, "/") == 0;
    if (!is_root && strncmp(path, FOLDER, strlen(FOLDER)) != 0)
        return NULL;
    const char *name = is_root ? "index.html" : path + strlen(FOLDER);
    for (const page_file *file = PAGE_FILES; file->name; file++)
        if (strcmp(file->name, name) == 0)
            return file;
    return NULL;
}

bool page_serve(http_exchange *x)
{
    const page_file *file = find_file(http_path(x));
    if (!file || (strcmp(http_method(x), "GET") != 0 && strcmp(http_method(x), "HEAD") != 0))
        return false;
    http_add_header(x, "Content-Security-Policy", POLICY);
    http_add_header(x, "X-Content-Type-Options", "nosniff");
    http_add_header(x, "Referrer-Policy", "no-referrer");
    http_add_header(x, "Cache-Control", "no-cache");
    http_reply_as(x, 200, file->content_type, &(buf){.data = (char *)file->bytes, .length = file->length});
    return true;
}
