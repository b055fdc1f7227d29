/* A temporary folder for a test's files. As cmocka's setup and teardown, these keep its path in `*state`. */
#pragma once

#include <ftw.h>
#include <stdio.h>

#include "base/alloc.h"
#include "base/file.h"
#include "tests/unit/unit.h"

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

static inline int scratch_create(void **state)
{
    const char *parent = getenv("TMPDIR");
    *state = xformat("%s/baton-test-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(*state) ? 0 : -1;
}

static inline int scratch_remove_item(const char *path, const struct stat *status, int kind,
                                      struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static inline int scratch_remove(void **state)
{
    int status = nftw(*state, scratch_remove_item, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

static inline void scratch_write(const char *folder, const char *name, const void *data, size_t length)
{
    char *path = xformat("%s/%s", folder, name);
    FILE *file = fopen(path, "wbe");
    free(path);
    CHECK(file);
    assert_int_equal(fwrite(data, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

static inline void scratch_write_json(const char *folder, const char *name, const json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT);
    scratch_write(folder, name, text, strlen(text));
    free(text);
}

/* JSON written with ' for ", which spares the backslashes in C. The caller frees the result. */
static inline char *requoted(const char *text)
{
    char *copy = xstrdup(text);
    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    return copy;
}

static inline void scratch_write_requoted(const char *folder, const char *name, const char *text)
{
    char *json = requoted(text);
    scratch_write(folder, name, json, strlen(json));
    free(json);
}

/* The caller owns the result. */
static inline json_t *fixture_json(const char *path)
{
    error err;
    json_t *json = file_read_json(path, &err);
    assert_ok(json, err);
    return json;
}
