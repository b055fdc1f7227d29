#include "router/access/keys.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <stdio.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/quota.h"
#include "base/vec.h"

enum {
    MAX_FILE_BYTES = 4 << 20,
    MAX_KEYS = 4096,
    MIN_KEY_LENGTH = 16, /* so that a stray word does not become a key */
    MAX_REQUESTS = 1 << 20,
    MAX_PRIORITY = 1000000,
};

static const char BLANKS[] = " \t";

typedef struct {
    digest key;
    size_t line;
    tenant tenant;
} entry;

struct key_ring {
    VEC(entry) entries;
    tenant everyone;
    sha256 *hash;
};

static digest digest_of(key_ring *ring, const char *purpose, const char *text)
{
    sha256_add(ring->hash, purpose, strlen(purpose) + 1);
    sha256_add(ring->hash, text, strlen(text));
    return sha256_finish(ring->hash);
}

static uint64_t id_of(key_ring *ring, const char *purpose, const char *text)
{
    uint64_t id;
    memcpy(&id, digest_of(ring, purpose, text).bytes, sizeof id);
    return id | 1;
}

/* The salt and the id are functions of the key, so that every router gives a tenant the same pages and share.
 */
static entry entry_of(key_ring *ring, const char *key, size_t line)
{
    entry e = {.key = digest_of(ring, "key", key),
               .line = line,
               .tenant = {.id = id_of(ring, "tenant of key", key),
                          .has_salt = true,
                          .salt = digest_of(ring, "salt of key", key)}};
    sha256_add(ring->hash, key, strlen(key));
    const digest plain = sha256_finish(ring->hash);
    snprintf(e.tenant.name, sizeof e.tenant.name, "key-%02x%02x%02x%02x", plain.bytes[0], plain.bytes[1],
             plain.bytes[2], plain.bytes[3]);
    return e;
}

static entry *find(const key_ring *ring, const digest *key)
{
    entry *found = NULL;
    for (size_t i = 0; i < ring->entries.count; i++)
        if (CRYPTO_memcmp(ring->entries.items[i].key.bytes, key->bytes, sizeof key->bytes) == 0)
            found = &ring->entries.items[i];
    return found;
}

/* The characters of a bearer token, which leave out what separates and quotes in other kinds of file. */
static bool is_token(const char *text)
{
    const char *at = text;
    while (*at && (isalnum((unsigned char)*at) || strchr("-._~+/", *at)))
        at++;
    return at > text && !at[strspn(at, "=")];
}

static bool read_number(const char *name, const char *text, int min, int max, int *value, error *err)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < min || number > max)
        return FAIL(err, "%s must be a whole number from %d to %d", name, min, max);
    *value = (int)number;
    return true;
}

/* NULL at the end of the line or the start of a comment. */
static char *take_word(char **rest)
{
    char *word = strtok_r(NULL, BLANKS, rest);
    return word && *word != '#' ? word : NULL;
}

typedef enum { NAME, SALT, LIMIT, PRIORITY, OPERATOR, N_SETTINGS } setting;

static const char *const SETTINGS[N_SETTINGS] = {"name=", "salt=", "max-requests=", "priority=", "operator"};

static setting setting_of(const char *word)
{
    setting which = NAME;
    while (which < OPERATOR && strncmp(word, SETTINGS[which], strlen(SETTINGS[which])) != 0)
        which++;
    return which < OPERATOR || !strcmp(word, SETTINGS[OPERATOR]) ? which : N_SETTINGS;
}

static bool apply_setting(key_ring *ring, setting which, const char *value, tenant *t, error *err)
{
    switch (which) {
    case NAME:
        if (!is_token(value) || strlen(value) >= sizeof t->name)
            return FAIL(err, "name must be up to %zu letters, digits and -._~+/", sizeof t->name - 1);
        snprintf(t->name, sizeof t->name, "%s", value);
        t->id = id_of(ring, "named tenant", value);
        return true;
    case SALT:
        t->salt = digest_of(ring, "named salt", value);
        return is_token(value) || FAIL(err, "salt must be a name made of letters, digits and -._~+/");
    case LIMIT:
        return read_number("max-requests", value, 1, MAX_REQUESTS, &t->max_requests, err);
    case PRIORITY:
        return read_number("priority", value, -MAX_PRIORITY, MAX_PRIORITY, &t->priority, err);
    default:
        t->is_operator = true;
        return true;
    }
}

static bool read_settings(key_ring *ring, char *rest, tenant *t, error *err)
{
    bool given[N_SETTINGS] = {0};
    int position = 2;
    for (const char *word; (word = take_word(&rest)); position++) {
        setting which = setting_of(word);
        if (which == N_SETTINGS || given[which])
            return FAIL(err,
                        "word %d must be name=NAME, salt=NAME, max-requests=N, priority=N or operator, each "
                        "at most once, or start a # comment",
                        position);
        given[which] = true;
        if (!apply_setting(ring, which, word + strlen(SETTINGS[which]), t, err))
            return false;
    }
    return true;
}

static bool read_line(key_ring *ring, char *rest, size_t line, error *err)
{
    const char *key = take_word(&rest);
    if (!key)
        return true;
    if (!is_token(key) || strlen(key) < MIN_KEY_LENGTH)
        return FAIL(
            err,
            "a line must start with # or with a key of at least %d letters, digits and -._~+/, without "
            "quotes and followed by a space",
            MIN_KEY_LENGTH);
    if (ring->entries.count == MAX_KEYS)
        return FAIL(err, "there may be at most %d keys", MAX_KEYS);
    entry e = entry_of(ring, key, line);
    const entry *twin = find(ring, &e.key);
    if (twin)
        return FAIL(err, "the same key is on line %zu", twin->line);
    if (!read_settings(ring, rest, &e.tenant, err))
        return false;
    if (strstr(e.tenant.name, key))
        return FAIL(err, "name is logged, so it must not hold the key");
    vec_push(&ring->entries, e);
    return true;
}

static bool read_lines(key_ring *ring, const char *path, buf *text, error *err)
{
    if (strlen(buf_text(text)) != text->length)
        return FAIL(err, "%s holds NUL bytes: save it as UTF-8, not UTF-16", path);
    size_t line = 1;
    for (char *at = text->data, *next; at && *at; at = next, line++) {
        char *end = at + strcspn(at, "\r\n");
        next = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        if (!read_line(ring, at, line, err)) {
            error_prefix(err, "%s, line %zu", path, line);
            return false;
        }
    }
    return ring->entries.count || FAIL(err, "%s holds no key", path);
}

static bool read_file(key_ring *ring, const char *path, error *err)
{
    buf text = {0};
    bool ok = file_read_text(path, MAX_FILE_BYTES, &text, err) && read_lines(ring, path, &text, err);
    buf_free(&text);
    return ok;
}

key_ring *key_ring_load(const char *key, const char *path, error *err)
{
    key_ring *ring = xcalloc(1, sizeof *ring);
    ring->hash = sha256_create();
    ring->everyone = (tenant){.id = 1, .is_operator = true};
    if (path && !read_file(ring, path, err)) {
        key_ring_free(ring);
        return NULL;
    }
    if (key) {
        entry e = entry_of(ring, key, 0);
        /* It may be short enough to guess from a digest. */
        snprintf(e.tenant.name, sizeof e.tenant.name, "operator");
        e.tenant.is_operator = true;
        entry *listed = find(ring, &e.key);
        if (listed)
            listed->tenant.is_operator = true;
        else
            vec_push(&ring->entries, e);
    }
    for (size_t i = 0; i < ring->entries.count; i++)
        ring->entries.items[i].tenant.has_rivals = ring->entries.count > 1;
    return ring;
}

void key_ring_free(key_ring *ring)
{
    if (!ring)
        return;
    vec_free(&ring->entries);
    sha256_free(ring->hash);
    free(ring);
}

tenant *key_ring_find(key_ring *ring, const char *offered)
{
    if (!ring->entries.count)
        return &ring->everyone;
    if (!offered)
        return NULL;
    digest key = digest_of(ring, "key", offered);
    entry *found = find(ring, &key);
    return found ? &found->tenant : NULL;
}

void tenant_confine_salt(const tenant *t, buf *salt)
{
    if (!t->has_salt)
        return;
    sha256 *hash = sha256_create();
    sha256_add(hash, t->salt.bytes, sizeof t->salt.bytes);
    sha256_add(hash, buf_text(salt), salt->length);
    digest confined = sha256_finish(hash);
    sha256_free(hash);
    buf_truncate(salt, 0);
    buf_append(salt, confined.bytes, sizeof confined.bytes);
}

int tenant_precedence(const tenant *t, int64_t priority)
{
    return (int)MAX(MIN(priority, 0), t->priority);
}

uint64_t tenant_owner(const tenant *t)
{
    return t->has_rivals ? t->id : QUOTA_SOLE_OWNER;
}
