#include "deploy/baton/cli/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/alloc.h"

enum { PIPE_BYTES = 1 << 20, LAST_LINES_S = 2 };

struct spool {
    int fd, original;
    FILE *from;
    pthread_t thread;
};

/* One write for each line, so that two spools can share a file. */
static void *copy_lines(void *argument)
{
    const spool *s = argument;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, s->from)) > 0;)
        (void)!write(s->original, line, length);
    free(line);
    return NULL;
}

spool *spool_open(int fd, error *err)
{
    int ends[2], original = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (original < 0 || pipe2(ends, O_CLOEXEC) != 0) {
        error_set(err, "cannot write to descriptor %d: %s", fd, strerror(errno));
        if (original >= 0)
            close(original);
        return NULL;
    }
    fcntl(ends[1], F_SETPIPE_SZ, PIPE_BYTES);
    CHECK(fcntl(ends[1], F_SETFL, O_NONBLOCK) == 0 && dup2(ends[1], fd) == fd);
    close(ends[1]);
    spool *s = xmalloc(sizeof *s);
    *s = (spool){.fd = fd, .from = fdopen(ends[0], "r"), .original = original};
    CHECK(s->from);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    CHECK(pthread_create(&s->thread, NULL, copy_lines, s) == 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return s;
}

void spool_close(spool *s)
{
    if (!s)
        return;
    dup2(s->original, s->fd);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LAST_LINES_S;
    if (pthread_timedjoin_np(s->thread, NULL, &deadline) != 0) {
        pthread_detach(s->thread); /* It is stuck in a write, and keeps the spool. */
        return;
    }
    fclose(s->from);
    close(s->original);
    free(s);
}
