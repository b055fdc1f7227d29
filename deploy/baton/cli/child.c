#include "deploy/baton/cli/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"

enum { READ_BYTES = 1 << 16, MAX_LINE_BYTES = 1 << 16, EXEC_FAILED = 127 };

__attribute__((noreturn)) static void become(const child *c, pid_t parent, int output_fd)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXEC_FAILED);
    setpgid(0, 0);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (!c->shares_stdout)
        dup2(output_fd, STDOUT_FILENO);
    dup2(output_fd, STDERR_FILENO);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    execv(c->argv.items[0], c->argv.items);
    dprintf(STDERR_FILENO, "baton: cannot run %s: %s\n", c->argv.items[0], strerror(errno));
    _exit(EXEC_FAILED);
}

bool child_start(child *c, error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL(err, "cannot start %s: %s", c->name, strerror(errno));
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become(c, parent, ends[1]);
    if (pid < 0)
        error_set(err, "cannot start %s: %s", c->name, strerror(errno));
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return false;
    }
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    c->pid = pid;
    c->output_fd = ends[0];
    return true;
}

void child_signal(const child *c, int number)
{
    if (c->pid > 0)
        kill(c->pid, number);
}

static void close_output(child *c)
{
    if (c->output_fd >= 0)
        close(c->output_fd);
    c->output_fd = -1;
}

void child_free(child *c)
{
    close_output(c);
    for (size_t i = 0; i < c->argv.count; i++)
        free(c->argv.items[i]);
    vec_free(&c->argv);
    buf_free(&c->output);
}

void child_read(child *c)
{
    char block[READ_BYTES]; /* as much as a pipe holds */
    ssize_t got = c->output_fd >= 0 ? read(c->output_fd, block, sizeof block) : -1;
    if (got == 0)
        close_output(c);
    if (got > 0) {
        buf_append(&c->output, block, got);
        c->output_ms = clock_ms();
    }
}

/* The length of the whole lines among the first `length` bytes. */
static size_t whole_lines(const buf *text, size_t length)
{
    const char *newline = memrchr(buf_text(text), '\n', length);
    return newline ? (size_t)(newline + 1 - text->data) : 0;
}

/* Log lines are "TIME LEVEL NAME: MESSAGE". */
static bool is_routine(const char *line)
{
    const char *level = line + strcspn(line, " \n");
    return strncmp(level, " info ", 6) == 0 || strncmp(level, " warn ", 6) == 0;
}

static void write_lines(const char *text, size_t length)
{
    static size_t n_dropped;
    for (const char *line = text, *end = text + length, *next; line < end; line = next) {
        const char *newline = memchr(line, '\n', end - line);
        next = newline ? newline + 1 : end;
        if (n_dropped &&
            fprintf(stderr, "baton: %zu lines were dropped, since nothing read them\n", n_dropped) > 0)
            n_dropped = 0;
        n_dropped += write(STDERR_FILENO, line, next - line) < 0;
    }
}

void child_relay(child *c, bool hold_complaint)
{
    size_t length = whole_lines(&c->output, c->output.length);
    if (c->output.length - length > MAX_LINE_BYTES) {
        length = c->output.length;
    } else if (length && hold_complaint) {
        size_t last_line = whole_lines(&c->output, length - 1);
        length = is_routine(c->output.data + last_line) ? length : last_line;
    }
    if (length) {
        write_lines(c->output.data, length);
        buf_drop_front(&c->output, length);
    }
}

void child_close(child *c)
{
    child_read(c);
    close_output(c);
    c->pid = 0;
    if (c->output.length && c->output.data[c->output.length - 1] != '\n')
        buf_append_byte(&c->output, '\n');
}
