#include "deploy/baton/cli/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "deploy/baton/cli/spool.h"

enum { PROBE_PERIOD_MS = 20, HOLD_COMPLAINT_MS = 3000 };
enum { FIRST_BACKOFF_MS = 200, MAX_BACKOFF_MS = 3200, HEALTHY_LIFE_MS = 10000 };
enum { WORKER_STOP_MS = 5000 };

/* A replacement must be starting before the requests that wait for it give up, which is 10 s after the router
 * left it. */
enum { WATCH_PERIOD_MS = 1000, FROZEN_MS = 4000 };

#define NEVER INT64_MAX

/* In the order in which they happen. */
typedef enum { STARTING, RUNNING, DRAINING, STOPPING_WORKERS, KILLING } phase;

typedef struct {
    child *children;
    size_t n_children;
    api_client *router;
    void (*on_ready)(api_client *router);
    int signal_fd;
    struct pollfd *polled; /* the children's outputs, then the signals */
    phase phase;
    int64_t deadline_ms;            /* of the next probe, or of this phase of stopping */
    json_int_t n_departed, n_exits; /* workers that have left the router, and exits that account for them */
    bool ends_with_terminal;
    bool failed;
    error *err;
} supervisor;

static bool is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

static bool has_terminal(void)
{
    int fd = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    return fd >= 0 && close(fd) == 0;
}

static int open_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &set, NULL);
    return signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

static void signal_all(const supervisor *s, int number)
{
    for (size_t i = 0; i < s->n_children; i++)
        child_signal(&s->children[i], number);
}

static bool any_running(const supervisor *s)
{
    for (size_t i = 0; i < s->n_children; i++) {
        if (s->children[i].pid)
            return true;
    }
    return false;
}

/* The router stops first, so that the workers are there to finish its open replies. */
static void enter(supervisor *s, phase next)
{
    s->phase = next;
    s->deadline_ms = NEVER;
    if (next == DRAINING) {
        signal_all(s, SIGCONT);
        child_signal(&s->children[0], SIGTERM);
    }
    if (next <= DRAINING) {
        s->deadline_ms = clock_ms() + WATCH_PERIOD_MS;
    } else if (next == STOPPING_WORKERS) {
        signal_all(s, SIGTERM);
        s->deadline_ms = clock_ms() + WORKER_STOP_MS;
    } else if (next == KILLING) {
        signal_all(s, SIGKILL);
    }
}

static void fail(supervisor *s)
{
    s->failed = true;
    enter(s, KILLING);
}

/* Notes which children the router knows. True if all are ready; one that it refused never will be. */
static bool probe(supervisor *s)
{
    error not_yet;
    json_t *cluster = api_call(s->router, "/cluster", NULL, &not_yet);
    const json_t *workers = json_object_get(cluster, "workers");
    s->n_departed = json_integer_value(json_object_get(cluster, "departed_workers"));
    size_t n_ready = 0;
    for (child *c = s->children + 1; c < s->children + s->n_children; c++)
        c->missed_ms = !workers || !c->has_served ? 0 : c->missed_ms ? c->missed_ms : clock_ms();
    for (size_t i = 0; i < json_array_size(workers) && !s->failed; i++) {
        const json_t *worker = json_array_get(workers, i);
        const char *state = json_string_value(json_object_get(worker, "state"));
        const char *refusal = json_string_value(json_object_get(worker, "reason"));
        for (child *c = s->children + 1; c < s->children + s->n_children; c++) {
            if (!c->pid || c->pid != json_integer_value(json_object_get(worker, "pid")))
                continue;
            c->has_joined = c->has_served = true;
            if (state && strcmp(state, "stuck") != 0)
                c->missed_ms = 0;
            n_ready += state && strcmp(state, "ready") == 0;
            if (refusal && s->phase == STARTING) {
                error_set(s->err, "the router refused %s: %s", c->name, refusal);
                fail(s);
            }
        }
    }
    json_decref(cluster);
    return s->phase == STARTING && n_ready >= s->n_children - 1 && api_is_ok(s->router, "/ready");
}

/* Its other ranks die with it. The router cannot miss a worker that it has never had, so until then only a
 * stop tells a frozen one from one that is slow to load. */
static void kill_frozen_workers(const supervisor *s)
{
    for (child *c = s->children + 1; c < s->children + s->n_children; c++) {
        int64_t since_ms = c->has_served ? c->missed_ms : c->stopped_ms;
        if (!since_ms || c->was_frozen || clock_ms() - since_ms < FROZEN_MS)
            continue;
        log_warn("%s (pid %d) is frozen; killing it", c->name, (int)c->pid);
        child_signal(c, SIGKILL);
        c->was_frozen = true;
    }
}

/* Open replies need workers until the router has gone. */
static bool is_wanted(const supervisor *s, const child *c)
{
    return s->phase <= RUNNING || (s->phase == DRAINING && c != s->children && s->children[0].pid);
}

static void schedule_restart(child *c, const error *why)
{
    int64_t now_ms = clock_ms();
    if (now_ms - c->started_ms >= HEALTHY_LIFE_MS)
        c->backoff_ms = 0;
    log_warn("%s; restarting it in %d ms", why->message, c->backoff_ms);
    c->restart_ms = now_ms + c->backoff_ms;
    c->backoff_ms = MIN(MAX(2 * c->backoff_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
}

static error describe_exit(const child *c, int status)
{
    error why;
    if (WIFSIGNALED(status))
        error_set(&why, "%s (pid %d) was ended by signal %d (%s)", c->name, (int)c->pid, WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
    else
        error_set(&why, "%s (pid %d) exited with status %d", c->name, (int)c->pid, WEXITSTATUS(status));
    return why;
}

static void on_exit_of(supervisor *s, child *c, int status)
{
    if (s->phase == STARTING && !c->has_joined)
        probe(s); /* It may have joined, served and even been forgotten since the last one. */
    bool had_joined = c != s->children && (c->has_joined || s->n_departed > s->n_exits);
    s->n_exits += had_joined;
    error why = describe_exit(c, status);
    child_close(c);
    bool failed_to_start = s->phase == STARTING && !had_joined && !c->was_frozen;
    c->has_served = c->was_frozen = false;
    c->missed_ms = c->stopped_ms = 0;
    if (s->failed)
        return;
    child_relay(c, true);
    bool explained = c->output.length && WIFEXITED(status);
    child_relay(c, false);
    if (failed_to_start) {
        bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        if (!explained)
            error_set(s->err, "%s while starting%s", why.message, killed ? "; memory may have run out" : "");
        fail(s);
    } else if (is_wanted(s, c)) {
        schedule_restart(c, &why);
    } else if (WIFSIGNALED(status) ? WTERMSIG(status) != SIGTERM : WEXITSTATUS(status) != 0) {
        log_warn("%s", why.message);
    }
}

static void reap(supervisor *s)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
        for (child *c = s->children; c < s->children + s->n_children; c++) {
            if (c->pid != pid)
                continue;
            if (WIFSTOPPED(status) || WIFCONTINUED(status))
                c->stopped_ms = WIFSTOPPED(status) ? clock_ms() : 0;
            else
                on_exit_of(s, c, status);
        }
    }
}

static void read_signals(supervisor *s)
{
    struct signalfd_siginfo info;
    while (read(s->signal_fd, &info, sizeof info) == sizeof info) {
        if (info.ssi_signo == SIGCHLD)
            continue;
        if (info.ssi_signo == SIGHUP && (!s->ends_with_terminal || has_terminal())) {
            if (s->phase !=
                STARTING) /* The router might not be ready for it, and has only just read its files. */
                child_signal(&s->children[0], SIGHUP);
        } else if (s->phase <= RUNNING) {
            log_info("stopping once open replies end; a second signal stops at once");
            enter(s, DRAINING);
        } else if (info.ssi_signo != SIGHUP) {
            enter(s, KILLING);
        }
    }
    reap(s);
}

static void start_due_children(supervisor *s)
{
    for (child *c = s->children; c < s->children + s->n_children; c++) {
        if (c->pid || !is_wanted(s, c) || c->restart_ms > clock_ms())
            continue;
        c->started_ms = clock_ms();
        error why;
        if (child_start(c, &why))
            continue;
        if (s->phase != STARTING) {
            schedule_restart(c, &why);
        } else {
            *s->err = why;
            fail(s);
        }
    }
}

static void advance(supervisor *s)
{
    bool due = clock_ms() >= s->deadline_ms;
    if (s->phase == STARTING && due) {
        if (probe(s)) {
            enter(s, RUNNING);
            s->on_ready(s->router);
        } else if (!s->failed) {
            kill_frozen_workers(s);
            s->deadline_ms = clock_ms() + PROBE_PERIOD_MS;
        }
    } else if (s->phase == DRAINING && !s->children[0].pid) {
        enter(s, STOPPING_WORKERS);
    } else if (s->phase <= DRAINING && due) {
        probe(s);
        kill_frozen_workers(s);
        s->deadline_ms = clock_ms() + WATCH_PERIOD_MS;
    } else if (s->phase == STOPPING_WORKERS && due) {
        enter(s, KILLING);
    }
}

static int timeout_ms(const supervisor *s)
{
    int64_t next_ms = s->deadline_ms;
    for (size_t i = 0; i < s->n_children; i++) {
        if (!s->children[i].pid && is_wanted(s, &s->children[i]))
            next_ms = MIN(next_ms, s->children[i].restart_ms);
    }
    int64_t left_ms = next_ms - clock_ms();
    return next_ms == NEVER ? -1 : (int)MAX(left_ms, 0);
}

/* Children that cannot start tend to fail alike. So during start-up a child's complaint waits for its exit,
 * and only the first to exit is heard. */
static void relay(const supervisor *s, child *c)
{
    if (s->failed)
        buf_truncate(&c->output, 0);
    else
        child_relay(c, s->phase == STARTING && clock_ms() - c->output_ms < HOLD_COMPLAINT_MS);
}

static void wait_for_events(supervisor *s)
{
    for (size_t i = 0; i < s->n_children; i++) {
        relay(s, &s->children[i]);
        s->polled[i] = (struct pollfd){.fd = s->children[i].output_fd, .events = POLLIN};
    }
    s->polled[s->n_children] = (struct pollfd){.fd = s->signal_fd, .events = POLLIN};
    if (poll(s->polled, s->n_children + 1, timeout_ms(s)) <= 0)
        return;
    for (size_t i = 0; i < s->n_children; i++) {
        if (s->polled[i].revents)
            child_read(&s->children[i]);
    }
    if (s->polled[s->n_children].revents)
        read_signals(s);
}

bool supervise(child *children, size_t n_children, api_client *router, void (*on_ready)(api_client *router),
               error *err)
{
    supervisor s = {.children = children,
                    .n_children = n_children,
                    .router = router,
                    .on_ready = on_ready,
                    .ends_with_terminal = has_terminal() && !is_ignored(SIGHUP), /* as under nohup */
                    .signal_fd = open_signals(),
                    .err = err};
    if (s.signal_fd < 0)
        return FAIL(err, "cannot watch for signals: %s", strerror(errno));
    *err = (error){0};
    spool *output = spool_open(STDOUT_FILENO, err), *log = output ? spool_open(STDERR_FILENO, err) : NULL;
    if (!log)
        fail(&s);
    s.polled = xcalloc(n_children + 1, sizeof *s.polled);
    start_due_children(&s);
    while (s.phase <= RUNNING || any_running(&s)) {
        wait_for_events(&s);
        start_due_children(&s);
        advance(&s);
    }
    free(s.polled);
    spool_close(output);
    spool_close(log);
    close(s.signal_fd);
    return !s.failed;
}
