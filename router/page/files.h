/* The contents of files/, which embed.cmake compiles in. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name, *content_type;
    size_t length;
    const char *bytes;
} page_file;

/* Ends with one that has no name. */
extern const page_file PAGE_FILES[];
