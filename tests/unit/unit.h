/* cmocka, after the headers that it needs. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

/* Fails with the error's own words. */
#define assert_ok(result, err)                                                                               \
    do {                                                                                                     \
        if (!(result)) {                                                                                     \
            fail_msg("%s: %s", #result, (err).message);                                                      \
            __builtin_unreachable();                                                                         \
        }                                                                                                    \
    } while (0)

#define assert_contains(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr((text), (part)))                                                                         \
            fail_msg("\"%s\" does not contain \"%s\"", (text), (part));                                      \
    } while (0)
