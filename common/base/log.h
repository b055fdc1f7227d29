/* One line per call on standard error, from any thread. Control characters are escaped, so text from
 * outside cannot forge a line. */
#pragma once

/* Names this process in every line. Call before starting threads; `name` must outlive them. */
void log_set_name(const char *name);

void log_line(const char *level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_line("info", __VA_ARGS__)
#define log_warn(...) log_line("warn", __VA_ARGS__)
#define log_error(...) log_line("error", __VA_ARGS__)
