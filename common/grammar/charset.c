#include "grammar/charset.h"

#include "base/macros.h"
#include "base/utf8.h"

static const int32_t PLAIN[] = {
    ' ',
    '"' - 1,
    '"' + 1,
    '<' - 1,
    '<' + 1,
    '\\' - 1,
    '\\' + 1,
    0x2027,
    0x202a,
    FIRST_SURROGATE - 1,
    LAST_SURROGATE + 1,
    MAX_CODE,
};
const word_span PLAIN_CHARACTERS = {PLAIN, COUNT_OF(PLAIN)};

void charset_add(word_vec *set, int32_t first, int32_t last)
{
    if (first > last)
        return;
    vec_push(set, first);
    vec_push(set, last);
}

static int by_first(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

void charset_tidy(word_vec *set)
{
    if (!set->count)
        return;
    int32_t *words = set->items;
    qsort(words, set->count / 2, 2 * sizeof *words, by_first);
    size_t kept = 2;
    for (size_t i = 2; i < set->count; i += 2) {
        if (words[i] <= words[kept - 1] + 1) {
            words[kept - 1] = MAX(words[kept - 1], words[i + 1]);
        } else {
            words[kept++] = words[i];
            words[kept++] = words[i + 1];
        }
    }
    set->count = kept;
    charset_remove(set, FIRST_SURROGATE, LAST_SURROGATE);
}

bool charset_is_tidy(word_span set)
{
    for (int i = 0; i + 1 < set.count; i += 2) {
        int32_t first = set.words[i], last = set.words[i + 1];
        if (first < (i ? set.words[i - 1] + 2 : 0) || last < first || last > MAX_CODE ||
            (first <= LAST_SURROGATE && last >= FIRST_SURROGATE))
            return false;
    }
    return set.count % 2 == 0;
}

void charset_remove(word_vec *set, int32_t first, int32_t last)
{
    word_vec rest = {0};
    for (size_t i = 0; i < set->count; i += 2) {
        charset_add(&rest, set->items[i], MIN(set->items[i + 1], first - 1));
        charset_add(&rest, MAX(set->items[i], last + 1), set->items[i + 1]);
    }
    vec_free(set);
    *set = rest;
}

void charset_negate(word_vec *set)
{
    word_vec rest = {0};
    for (size_t i = 0; i <= set->count; i += 2)
        charset_add(&rest, i ? set->items[i - 1] + 1 : 0, i < set->count ? set->items[i] - 1 : MAX_CODE);
    vec_free(set);
    *set = rest;
    charset_remove(set, FIRST_SURROGATE, LAST_SURROGATE);
}

/* The first range that does not end before `code`, or NULL. */
static const int32_t *range_from(word_span set, int32_t code)
{
    int low = 0, high = set.count / 2;
    while (low < high) {
        int middle = (low + high) / 2;
        if (set.words[2 * middle + 1] < code)
            low = middle + 1;
        else
            high = middle;
    }
    return 2 * low < set.count ? set.words + 2 * low : NULL;
}

bool charset_holds(word_span set, int32_t first, int32_t last)
{
    const int32_t *range = range_from(set, first);
    return range && range[0] <= first && last <= range[1];
}

bool charset_includes(word_span set, word_span subset)
{
    for (int i = 0; i < subset.count; i += 2)
        if (!charset_holds(set, subset.words[i], subset.words[i + 1]))
            return false;
    return true;
}

/* Progress is (bits read << 5 | the character's bytes << 2 | bytes missing), or only the bytes missing
 * when any would do. */
static int32_t progress_after(word_span set, int32_t bits, int length, int n_missing)
{
    static const int32_t LEAST_CODE[] = {0, 0, 0x80, 0x800, 0x10000};
    int32_t start = bits << 6 * n_missing, last = start + (1 << 6 * n_missing) - 1;
    int32_t first = MAX(start, LEAST_CODE[length]);
    const int32_t *range = range_from(set, first);
    if (first > last || !range || range[0] > last)
        return CHARSET_REFUSED;
    if (first == start && range[0] <= first && last <= range[1])
        return n_missing;
    return bits << 5 | length << 2 | n_missing;
}

int32_t charset_step(word_span set, int32_t progress, uint8_t byte)
{
    bool continues = utf8_continues(byte);
    int n_missing = (progress & 3) - 1;
    if (continues != (n_missing >= 0) || byte >= 0xf8)
        return CHARSET_REFUSED;
    if (n_missing < 0) {
        int length = byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
        return progress_after(set, length == 1 ? byte : byte & (0x7f >> length), length, length - 1);
    }
    int length = progress >> 2 & 7;
    return length ? progress_after(set, (progress >> 5) << 6 | (byte & 0x3f), length, n_missing) : n_missing;
}

/* The range or gap in which a character lies. */
static byte_range surroundings(word_span set, int32_t code)
{
    const int32_t *range = range_from(set, code), *after = range ? range : set.words + set.count;
    if (range && range[0] <= code)
        return (byte_range){range[0], range[1]};
    return (byte_range){after > set.words ? after[-1] + 1 : 0, range ? range[0] - 1 : MAX_CODE};
}

static void intersect(byte_range *range, byte_range other)
{
    *range = (byte_range){MAX(range->first, other.first), MIN(range->last, other.last)};
}

bool charset_narrow(word_span set, int32_t progress, uint8_t byte, byte_range *alike)
{
    static const byte_range KINDS[] = {{0, 0x7f}, {0x80, 0xbf}, {0xc0, 0xff}};
    bool starts = progress == CHARSET_START, continues = utf8_continues(byte);
    if (starts && (!set.count || set.words[set.count - 1] < 0x80)) {
        intersect(alike, surroundings(set, byte));
        return false;
    }
    intersect(alike, KINDS[byte < 0x80 ? 0 : continues ? 1 : 2]);
    if (starts && byte < 0x80) {
        intersect(alike, surroundings(set, byte));
    } else if (starts != continues && (starts || progress >> 2)) {
        int32_t next = charset_step(set, progress, byte);
        byte_range same = {byte, byte};
        while (same.first > alike->first && charset_step(set, progress, same.first - 1) == next)
            same.first--;
        while (same.last < alike->last && charset_step(set, progress, same.last + 1) == next)
            same.last++;
        *alike = same;
        return true;
    }
    return false;
}
