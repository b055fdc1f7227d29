#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum { MAX_MESSAGE = 1000, MAX_HEADER = 96 };

static const char *process_name = "baton";
static log_level least_level;

void log_set_name(const char *name)
{
    process_name = name;
}

void log_set_level(log_level level)
{
    least_level = level;
}

void log_line(log_level level, const char *format, ...)
{
    static const char *const NAMES[] = {"info", "warn", "error"};
    if (level < least_level)
        return;
    char message[MAX_MESSAGE], line[MAX_HEADER + 4 * MAX_MESSAGE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(line, MAX_HEADER, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    length += snprintf(line + length, MAX_HEADER - length, ".%03ldZ %-5.5s %.32s: ", now.tv_nsec / 1000000,
                       NAMES[level], process_name);
    for (const unsigned char *c = (const unsigned char *)message; *c; c++) {
        if (*c < 0x20 || *c == 0x7f)
            length += snprintf(line + length, 5, "\\x%02x", *c);
        else
            line[length++] = (char)*c;
    }
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}
