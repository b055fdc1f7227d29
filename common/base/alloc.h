/* Allocation that ends the process when it fails. Sizes from outside are bounded before they get here. */
#pragma once

#include <stddef.h>
#include <stdlib.h>

__attribute__((returns_nonnull)) void *xmalloc(size_t size);
__attribute__((returns_nonnull)) void *xcalloc(size_t count, size_t size);
__attribute__((returns_nonnull)) void *xrealloc(void *old, size_t count, size_t size);
__attribute__((returns_nonnull)) void *xmemdup(const void *data, size_t size);
__attribute__((returns_nonnull)) char *xstrdup(const char *text);
__attribute__((returns_nonnull, format(printf, 1, 2))) char *xformat(const char *format, ...);
