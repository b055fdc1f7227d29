#include "options/suggest.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

enum { MAX_WORD = 48, MIN_PREFIX = 3 };

/* Insertions, deletions, changes and swaps of neighbours that turn one word into the other. */
static size_t edit_distance(const char *a, size_t n_a, const char *b, size_t n_b)
{
    uint8_t cost[MAX_WORD + 1][MAX_WORD + 1] = {{0}};
    for (size_t i = 0; i <= n_a; i++) {
        for (size_t j = 0; j <= n_b; j++) {
            if (!i || !j) {
                cost[i][j] = (uint8_t)(i + j);
                continue;
            }
            int best = MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[n_a][n_b];
}

void suggestion_consider(suggestion *s, const char *candidate)
{
    size_t length = strlen(candidate);
    if (s->length > MAX_WORD || length > MAX_WORD)
        return;
    size_t distance = edit_distance(s->typed, s->length, candidate, length);
    bool abbreviates = s->length >= MIN_PREFIX && strncmp(s->typed, candidate, s->length) == 0;
    if ((abbreviates || distance <= MAX(1, s->length / 3)) && (!s->best || distance < s->best_distance)) {
        s->best = candidate;
        s->best_distance = distance;
    }
}
