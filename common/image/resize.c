#include "image/resize.h"

#include <math.h>

#include "base/macros.h"
#include "image/image.h"

/* Both passes blend runs of this many pixels, a fixed count that the compiler vectorises. */
enum { RUN_PIXELS = 16, RUN_BYTES = RUN_PIXELS * IMAGE_CHANNELS, MAX_PRECISION = 22 };

typedef struct {
    int first, count;
} tap_range;

/* For each place along one axis of the result, the source places that it blends. */
typedef struct {
    tap_range *ranges;
    int16_t *weights; /* [n_places, max_taps], with `precision` bits of fraction */
    size_t max_taps;
    int precision;
} filter;

static double cubic(double x)
{
    const double a = -0.5;
    x = fabs(x);
    if (x < 1)
        return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

static tap_range weigh(int place, double scale, int n_source, double *weights)
{
    double spread = MAX(scale, 1), centre = scale * (place + 0.5), total = 0;
    int first = MAX((int)(centre - 2 * spread + 0.5), 0);
    int count = MIN((int)(centre + 2 * spread + 0.5), n_source) - first;
    for (int i = 0; i < count; i++)
        total += weights[i] = cubic((first + i - centre + 0.5) * (1 / spread));
    for (int i = 0; i < count; i++)
        weights[i] /= total;
    return (tap_range){first, count};
}

static filter filter_create(int n_source, int n_places)
{
    double scale = (double)n_source / n_places, largest = 0;
    filter f = {.ranges = xcalloc(n_places, sizeof *f.ranges),
                .max_taps = 2 * (size_t)ceil(2 * MAX(scale, 1)) + 1};
    size_t n_weights = n_places * f.max_taps;
    double *exact = xcalloc(n_weights, sizeof *exact);
    for (int place = 0; place < n_places; place++)
        f.ranges[place] = weigh(place, scale, n_source, exact + place * f.max_taps);
    for (size_t i = 0; i < n_weights; i++)
        largest = MAX(largest, exact[i]);
    while (f.precision < MAX_PRECISION && lround(ldexp(largest, f.precision + 1)) <= INT16_MAX)
        f.precision++;
    f.weights = xcalloc(n_weights, sizeof *f.weights);
    for (size_t i = 0; i < n_weights; i++)
        f.weights[i] = (int16_t)lround(ldexp(exact[i], f.precision));
    free(exact);
    return f;
}

static void filter_free(filter *f)
{
    free(f->ranges);
    free(f->weights);
}

/* `runs` has one run for each source place, `step` bytes apart. */
static void blend(const filter *f, int place, const uint8_t *runs, size_t step, uint8_t *restrict out)
{
    const int16_t *weights = f->weights + place * f->max_taps;
    tap_range range = f->ranges[place];
    int32_t sums[RUN_BYTES];
    for (int i = 0; i < RUN_BYTES; i++)
        sums[i] = (1 << f->precision) / 2;
    runs += range.first * step;
    for (int tap = 0; tap < range.count; tap++)
        for (int i = 0; i < RUN_BYTES; i++)
            sums[i] += weights[tap] * (int16_t)runs[tap * step + i];
    for (int i = 0; i < RUN_BYTES; i++) {
        int16_t level = (int16_t)(sums[i] >> f->precision);
        out[i] = (uint8_t)MIN(MAX(level, 0), UINT8_MAX);
    }
}

/* A strip of rows is gathered column by column, so that each column is a run. That also turns the picture. */
static void scale_rows(const pixel_view *source, int width, uint8_t *out, size_t out_row_bytes)
{
    filter f = filter_create(source->width, width);
    uint8_t *columns = xcalloc(source->width, RUN_BYTES), run[RUN_BYTES];
    for (int top = 0; top < source->height; top += RUN_PIXELS) {
        int n_rows = MIN(RUN_PIXELS, source->height - top);
        for (int x = 0; x < source->width; x++)
            for (int y = 0; y < n_rows; y++)
                memcpy(columns + x * RUN_BYTES + y * IMAGE_CHANNELS,
                       source->first + (x * source->column_step + (top + y) * source->row_step),
                       IMAGE_CHANNELS);
        for (int x = 0; x < width; x++) {
            blend(&f, x, columns, RUN_BYTES, run);
            for (int y = 0; y < n_rows; y++)
                memcpy(out + (top + y) * out_row_bytes + x * IMAGE_CHANNELS, run + y * IMAGE_CHANNELS,
                       IMAGE_CHANNELS);
        }
    }
    free(columns);
    filter_free(&f);
}

void resize_bicubic(const pixel_view *source, int width, int height, uint8_t *out)
{
    size_t row_bytes = (size_t)width * IMAGE_CHANNELS, padded_bytes = ROUND_UP(row_bytes, RUN_BYTES);
    uint8_t *rows = xcalloc(source->height, padded_bytes), *row = xmalloc(padded_bytes);
    scale_rows(source, width, rows, padded_bytes);
    filter f = filter_create(source->height, height);
    for (int y = 0; y < height; y++) {
        for (size_t at = 0; at < row_bytes; at += RUN_BYTES)
            blend(&f, y, rows + at, padded_bytes, row + at);
        memcpy(out + y * row_bytes, row, row_bytes);
    }
    filter_free(&f);
    free(row);
    free(rows);
}
