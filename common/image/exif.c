#include "image/exif.h"

#include "base/macros.h"
#include "image/codec.h"

enum { HEADER_BYTES = 8, ENTRY_BYTES = 12, ORIENTATION_TAG = 0x112, TYPE_LONG = 4 };

/* From the first directory of a TIFF structure; 0 if it is not there. */
static uint32_t orientation_value(image_file tiff)
{
    bool big = file_has_at(tiff, 0, "MM", 2);
    if (tiff.length < HEADER_BYTES || (!big && !file_has_at(tiff, 0, "II", 2)))
        return 0;
    size_t at = read_number(tiff.bytes + 4, 4, big);
    uint32_t n_entries = at + 2 <= tiff.length ? read_number(tiff.bytes + at, 2, big) : 0;
    for (at += 2; n_entries-- && at + ENTRY_BYTES <= tiff.length; at += ENTRY_BYTES) {
        const uint8_t *entry = tiff.bytes + at;
        if (read_number(entry, 2, big) == ORIENTATION_TAG)
            return read_number(entry + 8, read_number(entry + 2, 2, big) == TYPE_LONG ? 4 : 2, big);
    }
    return 0;
}

orientation exif_orientation(image_file exif)
{
    static const orientation BY_VALUE[] = {
        [2] = {.reverse_columns = true},
        [3] = {.reverse_columns = true, .reverse_rows = true},
        [4] = {.reverse_rows = true},
        [5] = {.transpose = true},
        [6] = {.reverse_rows = true, .transpose = true},
        [7] = {.reverse_columns = true, .reverse_rows = true, .transpose = true},
        [8] = {.reverse_columns = true, .transpose = true},
    };
    if (file_has_at(exif, 0, EXIF_MARK, EXIF_MARK_BYTES))
        exif = (image_file){exif.bytes + EXIF_MARK_BYTES, exif.length - EXIF_MARK_BYTES};
    uint32_t value = orientation_value(exif);
    return BY_VALUE[value < COUNT_OF(BY_VALUE) ? value : 0];
}
