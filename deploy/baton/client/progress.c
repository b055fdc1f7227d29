#include "deploy/baton/client/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"

enum { BAR_PERIOD_MS = 100, LINE_PERIOD_MS = 5000, BAR_CELLS = 20, DEFAULT_COLUMNS = 80 };

size_text format_size(int64_t bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1000; unit++)
        amount /= 1000;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, amount, units[unit]);
    return size;
}

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : DEFAULT_COLUMNS;
}

progress progress_start(const char *label)
{
    int64_t now_ms = clock_ms();
    return (progress){
        .label = label, .start_ms = now_ms, .shown_ms = now_ms, .on_terminal = isatty(STDERR_FILENO)};
}

bool progress_is_due(const progress *p)
{
    return clock_ms() - p->shown_ms >= (p->on_terminal ? BAR_PERIOD_MS : LINE_PERIOD_MS);
}

void progress_draw(progress *p, int percent, const char *figures)
{
    p->shown_ms = clock_ms();
    if (!p->on_terminal) {
        fprintf(stderr, "%3d%% %s  %s\n", percent, figures, p->label);
        return;
    }
    char bar[BAR_CELLS + 1] = {0}, line[320];
    memset(bar, '-', BAR_CELLS);
    memset(bar, '#', (size_t)MIN(percent, 100) * BAR_CELLS / 100);
    snprintf(line, sizeof line, "[%s] %3d%% %s  %s", bar, percent, figures, p->label);
    /* A line that wrapped could not be drawn over. */
    fprintf(stderr, "\r%.*s\033[K", terminal_columns() - 1, line);
    p->bar_is_drawn = true;
}

static void show(progress *p, int64_t done_bytes)
{
    int percent = p->total_bytes ? (int)(100.0 * (double)done_bytes / (double)p->total_bytes) : 100;
    int64_t elapsed_ms = clock_ms() - p->start_ms;
    int64_t bytes_per_s = MAX(done_bytes - p->first_bytes, 0) * 1000 / MAX(elapsed_ms, 1);
    char figures[64];
    snprintf(figures, sizeof figures, "of %8s %8s/s", format_size(p->total_bytes).text,
             format_size(bytes_per_s).text);
    progress_draw(p, percent, figures);
}

progress progress_begin(const char *label, int64_t done_bytes, int64_t total_bytes)
{
    progress p = progress_start(label);
    p.total_bytes = total_bytes;
    p.first_bytes = done_bytes;
    if (p.on_terminal)
        show(&p, done_bytes);
    return p;
}

void progress_update(progress *p, int64_t done_bytes)
{
    if (progress_is_due(p))
        show(p, done_bytes);
}

void progress_finish(progress *p)
{
    show(p, p->total_bytes);
    if (p->bar_is_drawn)
        fputc('\n', stderr);
    p->bar_is_drawn = false;
}

void progress_clear(progress *p)
{
    if (p->bar_is_drawn)
        fputs("\r\033[K", stderr);
    p->bar_is_drawn = false;
}
