/* Failures that are ordinary results. A function that can fail returns false or NULL, and whoever knows
 * the cause describes it once, in words an operator can act on. */
#pragma once

#include <stdbool.h>

typedef struct {
    char message[512];
} error;

void error_set(error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "CONTEXT: " before the message. */
void error_prefix(error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For `return FAIL(err, ...)` in a function that returns bool. */
#define FAIL(err, ...) (error_set((err), __VA_ARGS__), false)

__attribute__((noreturn)) void check_failed(const char *condition, const char *file, int line);

/* Asserts what only our own bug could break, in release builds too. */
#define CHECK(condition)                                                                                     \
    (__builtin_expect(!!(condition), 1) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
