#include "tokenizer/unicode.h"

#include <utf8proc.h>

#include "base/allowance.h"
#include "base/error.h"
#include "base/macros.h"
#include "base/vec.h"

enum { MAX_DECOMPOSITION = 18 };

typedef VEC(int32_t) code_vec;

const unicode_range *unicode_lookup(const unicode_table *table, int32_t code)
{
    if (code < table->ranges[0].first)
        return NULL;
    for (size_t low = 0, high = table->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (code < table->ranges[middle].first)
            high = middle;
        else if (code > table->ranges[middle].last)
            low = middle + 1;
        else
            return &table->ranges[middle];
    }
    return NULL;
}

bool unicode_is_white(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t code)
{
    /* The joiners, and the letters in circles and squares. */
    static const unicode_range others[] = {{0x200c, 0x200d, 0},
                                           {0x24b6, 0x24e9, 0},
                                           {0x1f130, 0x1f149, 0},
                                           {0x1f150, 0x1f169, 0},
                                           {0x1f170, 0x1f189, 0}};
    const unicode_range *newer = unicode_lookup(&unicode_stand_ins, code);
    utf8proc_category_t category = utf8proc_category(newer ? newer->stand_in : code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC ||
           unicode_lookup(&(unicode_table){others, COUNT_OF(others)}, code);
}

text_span unicode_for_matching(text_span text, buf *storage)
{
    buf_truncate(storage, 0);
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        const unicode_range *newer = unicode_lookup(&unicode_stand_ins, utf8_next(text, &at));
        if (!newer)
            continue;
        if (!storage->length)
            buf_append(storage, text.data, text.length);
        utf8_encode(newer->stand_in, storage->data + start);
    }
    return storage->length ? (text_span){storage->data, text.length} : text;
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

/* A stable counting sort. utf8proc's own takes quadratic time on a long run of marks. */
static void sort_marks(int32_t *marks, size_t count)
{
    size_t starts[UINT8_MAX + 2] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COUNT_OF(starts); i++)
        starts[i] += starts[i - 1];
    int32_t *unsorted = xmemdup(marks, count * sizeof *marks);
    for (size_t i = 0; i < count; i++)
        marks[starts[combining_class(unsorted[i])]++] = unsorted[i];
    free(unsorted);
}

static void order_marks(code_vec *codes)
{
    for (size_t start = 0, end = 0; start < codes->count; start = ++end) {
        while (end < codes->count && combining_class(codes->items[end]))
            end++;
        if (end - start > 1)
            sort_marks(codes->items + start, end - start);
    }
}

/* Finishes the decomposed `codes` and moves them to `out`. */
static void flush_codes(code_vec *codes, normal_form form, buf *out)
{
    order_marks(codes);
    if (form.composed && codes->count)
        codes->count =
            utf8proc_normalize_utf32(codes->items, codes->count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < codes->count; i++)
        utf8_append(out, codes->items[i]);
    codes->count = 0;
}

static bool is_ascii(text_span text)
{
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] & 0x80)
            return false;
    return true;
}

text_span unicode_normalize(text_span text, normal_form form, buf *storage)
{
    if (is_ascii(text))
        return text;
    buf_truncate(storage, 0);
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0);
    code_vec codes = {0};
    for (size_t at = 0;
         at < text.length && allowance_fits(storage->length + 2 * codes.count * sizeof(int32_t));) {
        size_t start = at;
        int32_t code = utf8_next(text, &at);
        if (unicode_lookup(&unicode_unnormalized, code) || unicode_lookup(&unicode_stand_ins, code)) {
            flush_codes(&codes, form, storage);
            buf_append(storage, text.data + start, at - start);
            continue;
        }
        vec_reserve(&codes, codes.count + MAX_DECOMPOSITION);
        ptrdiff_t count =
            utf8proc_decompose_char(code, codes.items + codes.count, MAX_DECOMPOSITION, options, NULL);
        CHECK(count > 0 && count <= MAX_DECOMPOSITION);
        codes.count += count;
    }
    flush_codes(&codes, form, storage);
    vec_free(&codes);
    return (text_span){storage->data, storage->length};
}
