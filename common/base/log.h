/* One line per call on standard error, from any thread. Control characters are escaped, so text from
 * outside cannot forge a line. */
#pragma once

/* Names this process in every line. Call before starting threads; `name` must outlive them. */
void log_set_name(const char *name);

typedef enum { LEVEL_INFO, LEVEL_WARN, LEVEL_ERROR } log_level;

/* Leaves out the lines below this level. Call before starting threads. */
void log_set_level(log_level level);

void log_line(log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_line(LEVEL_INFO, __VA_ARGS__)
#define log_warn(...) log_line(LEVEL_WARN, __VA_ARGS__)
#define log_error(...) log_line(LEVEL_ERROR, __VA_ARGS__)
