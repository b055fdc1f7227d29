/* Who may call the router. Only digests of the keys are kept. Loop thread only. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/sha256.h"

enum { TENANT_NAME_SIZE = 65 };

/* The holder of a key, or everyone where there are no keys. A plain value: a request keeps its own copy. */
typedef struct {
    uint64_t id; /* equal for keys of one name, at every router; never 0 */
    char name[TENANT_NAME_SIZE];
    bool has_salt;
    digest salt;
    int max_requests; /* 0: no limit of its own */
    int priority;     /* the most urgent that counts against other tenants */
    bool is_operator;
    bool has_rivals;
} tenant;

typedef struct key_ring key_ring;

/* Either may be NULL; with neither, everyone is let in. An error names a line, and quotes nothing from it. */
key_ring *key_ring_load(const char *key, const char *path, error *err);
void key_ring_free(key_ring *ring);

/* NULL if `offered`, which may be NULL, is no key. The time taken tells nothing about the keys but their
 * number. The tenant belongs to the ring. */
tenant *key_ring_find(key_ring *ring, const char *offered);

/* Turns a request's cache salt into one that no other tenant's request can have. Any thread. */
void tenant_confine_salt(const tenant *t, buf *salt);

/* What a request's `priority` counts for against other tenants' requests. Lower goes first. */
int tenant_precedence(const tenant *t, int64_t priority);

/* As base/quota.h knows it. */
uint64_t tenant_owner(const tenant *t);
