/* Progress on standard error: a bar on a terminal, and now and then a line elsewhere. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *label;
    int64_t total_bytes, first_bytes;
    int64_t start_ms, shown_ms;
    bool on_terminal, bar_is_drawn;
} progress;

typedef struct {
    char text[16];
} size_text;

/* Such as "269.1 MB". */
size_text format_size(int64_t bytes);

/* For any kind of work: draw whenever it is due. `label` follows the figures, and must outlive `progress`. */
progress progress_start(const char *label);
bool progress_is_due(const progress *p);
void progress_draw(progress *p, int percent, const char *figures);

/* For a download. */
progress progress_begin(const char *label, int64_t done_bytes, int64_t total_bytes);
void progress_update(progress *p, int64_t done_bytes);
void progress_finish(progress *p);

/* Removes the bar, so that something else can be printed. */
void progress_clear(progress *p);
