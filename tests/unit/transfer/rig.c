#include "tests/unit/transfer/rig.h"

#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"

#define CHILD_FLAG "--transfer-rig"

typedef struct {
    uint64_t seed; /* of its pages, and its id as a peer */
    size_t address_length;
    char address[8192];
} identity;

struct rig {
    rig_options options;
    identity self;
    pid_t child;
    int socket;
    backend *backend;
    page_store store;
    transfer *transfer;
};

typedef enum { EXPECT, BEGIN, SEND, SEND_LAST, CANCEL, NEXT_EVENT, GET_STATE, HOLDS } verb;

typedef struct {
    verb verb;
    uint64_t id;
    span pages, from;
    size_t record_bytes;
    int timeout_ms;
    identity other;
} request;

typedef union {
    rig_event event;
    rig_state state;
    bool holds;
} reply;

static void require(bool ok, const error *err)
{
    if (!ok) {
        log_error("%s", err->message);
        exit(1);
    }
}

static void fill_layer_page(const rig *r, uint64_t seed, int layer, int page, uint64_t *words)
{
    uint64_t stream = random_at(random_at(seed, layer), page);
    for (size_t i = 0; i < r->store.layer_page_bytes / sizeof *words; i++)
        words[i] = random_at(stream, i);
}

static void *layer_page(const rig *r, int layer, int page)
{
    return (char *)r->store.base + ((size_t)layer * r->store.n_pages + page) * r->store.layer_page_bytes;
}

bool rig_uses_gpu(void)
{
    const char *backends = getenv("BATON_TEST_BACKENDS");
    return backends && strstr(backends, "cuda");
}

/* Once it is loaded, it answers to NCCL's name. */
static void *load_standin(void)
{
    char program[PATH_MAX] = {0};
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    char *path = xformat("%s/../tests/standin/libnccl.so.2", dirname(program));
    void *library = dlopen(path, RTLD_NOW);
    free(path);
    if (!library)
        log_error("%s", dlerror());
    CHECK(library);
    return library;
}

static void open_pool(rig *r)
{
    const rig_options *o = &r->options;
    error err;
    backend *b = r->backend =
        !o->on_cpu && rig_uses_gpu() ? backend_open_cuda(0, &err) : backend_open_cpu(NULL, 1, &err);
    require(b, &err);
    r->store = (page_store){b->alloc(b, o->layer_page_bytes * o->n_layers * o->n_pages), o->n_layers,
                            o->n_pages, o->layer_page_bytes};
    CHECK(r->store.base);
    uint64_t *words = xmalloc(o->layer_page_bytes);
    for (int layer = 0; layer < o->n_layers; layer++) {
        for (int page = 0; page < o->n_pages; page++) {
            fill_layer_page(r, r->self.seed, layer, page, words);
            b->upload(b, layer_page(r, layer, page), words, o->layer_page_bytes);
        }
    }
    free(words);
    require(b->finish(b, &err), &err);
}

static void open_here(rig *r)
{
    const rig_options *o = &r->options;
    r->self.seed = random_id();
    transfer_config config = {.layout = {{o->layout}},
                              .key = o->key,
                              .host = "127.0.0.1",
                              .over_nccl = o->over_nccl,
                              .shares_gpu = !o->hides_sharing,
                              .message_bytes = o->message_bytes,
                              .stall_ms = o->stall_ms};
    void *standin = o->over_nccl && !rig_uses_gpu() ? load_standin() : NULL;
    char name[TRANSFER_NAME_SIZE];
    error err;
    require(transfer_prepare(&config, name, &err), &err);
    open_pool(r);
    if (standin)
        ((void (*)(backend *))dlsym(standin, "standin_add_streams"))(r->backend);
    config.backend = r->backend;
    config.store = r->store;
    r->transfer = o->carrier ? transfer_open_over(o->carrier, &config, &err) : transfer_open(&config, &err);
    require(r->transfer, &err);
    const void *address = transfer_address(r->transfer, &r->self.address_length);
    CHECK(r->self.address_length <= sizeof r->self.address);
    memcpy(r->self.address, address, r->self.address_length);
}

static int32_t *list_pages(span s)
{
    int32_t *pages = xcalloc(s.count, sizeof *pages);
    for (int i = 0; i < s.count; i++)
        pages[i] = s.first + i * s.step;
    return pages;
}

static uint8_t *make_record(uint64_t id, size_t bytes)
{
    uint8_t *record = xmalloc(bytes);
    for (size_t i = 0; i < bytes; i++)
        record[i] = (uint8_t)random_at(id, i);
    return record;
}

static rig_event next_event(rig *r, int timeout_ms)
{
    mailbox *events = transfer_events(r->transfer);
    poll(&(struct pollfd){.fd = mailbox_fd(events), .events = POLLIN}, 1, timeout_ms);
    rig_event e = {0};
    e.came = mailbox_take(events, &e.event);
    uint8_t *record = make_record(e.event.id, e.event.record_bytes);
    e.record_intact = !e.event.record_bytes || !memcmp(record, e.event.record, e.event.record_bytes);
    free(record);
    free(e.event.record);
    e.event.record = NULL;
    return e;
}

static rig_state get_state(const rig *r)
{
    rig_state state = {.totals = transfer_get_totals(r->transfer)};
    snprintf(state.description, sizeof state.description, "%s", transfer_describe(r->transfer));
    glob_t descriptors;
    CHECK(glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &descriptors) == 0);
    state.n_descriptors = (int)descriptors.gl_pathc;
    globfree(&descriptors);
    return state;
}

static bool holds(const rig *r, const request *q)
{
    size_t bytes = r->store.layer_page_bytes;
    uint64_t *wanted = xmalloc(bytes), *found = xmalloc(bytes);
    bool same = true;
    for (int layer = 0; layer < r->store.n_layers; layer++) {
        for (int i = 0; same && i < q->pages.count; i++) {
            error err;
            r->backend->download(r->backend, found, layer_page(r, layer, q->pages.first + i * q->pages.step),
                                 bytes);
            require(r->backend->finish(r->backend, &err), &err);
            fill_layer_page(r, q->other.seed, layer, q->from.first + i * q->from.step, wanted);
            same = !memcmp(wanted, found, bytes);
        }
    }
    free(wanted);
    free(found);
    return same;
}

static reply perform(rig *r, const request *q)
{
    reply answer = {0};
    int32_t *pages = list_pages(q->pages);
    uint8_t *record = make_record(q->id, q->record_bytes);
    switch (q->verb) {
    case EXPECT:
        transfer_expect(r->transfer, q->id, pages, q->pages.count, 0);
        break;
    case BEGIN:
        transfer_begin(r->transfer, q->id, q->other.seed, q->other.address, q->other.address_length);
        break;
    case SEND:
        transfer_send(r->transfer, q->id, pages, q->pages.count);
        break;
    case SEND_LAST:
        transfer_send_last(r->transfer, q->id, pages, q->pages.count, 0, record, q->record_bytes);
        break;
    case CANCEL:
        transfer_cancel(r->transfer, q->id);
        break;
    case NEXT_EVENT:
        answer.event = next_event(r, q->timeout_ms);
        break;
    case GET_STATE:
        answer.state = get_state(r);
        break;
    case HOLDS:
        answer.holds = holds(r, q);
        break;
    }
    free(pages);
    free(record);
    return answer;
}

static void exchange(const rig *r, const void *out, size_t out_bytes, void *in, size_t in_bytes)
{
    CHECK(send(r->socket, out, out_bytes, MSG_NOSIGNAL) == (ssize_t)out_bytes);
    CHECK(recv(r->socket, in, in_bytes, MSG_WAITALL) == (ssize_t)in_bytes);
}

static reply call(rig *r, request q)
{
    if (!r->options.in_child)
        return perform(r, &q);
    reply answer;
    exchange(r, &q, sizeof q, &answer, sizeof answer);
    return answer;
}

/* As a sandbox would, in which a process still passes UCX's test of writing to itself. */
static void refuse_cma(int code)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, getpid(), 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | code),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(steps), steps}) == 0);
}

void rig_serve_if_child(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], CHILD_FLAG) != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    rig_options options;
    CHECK(recv(STDIN_FILENO, &options, sizeof options, MSG_WAITALL) == sizeof options);
    if (options.refused_cma_errno)
        refuse_cma(options.refused_cma_errno);
    if (options.puts)
        setenv("UCX_RNDV_SCHEME", "put_zcopy", 1);
    unsetenv("NCCL_HOSTID"); /* a sender in the parent may have set it */
    options.in_child = false;
    rig *r = rig_open(options);
    CHECK(write(STDIN_FILENO, &r->self, sizeof r->self) == sizeof r->self);
    request q;
    while (recv(STDIN_FILENO, &q, sizeof q, MSG_WAITALL) == sizeof q) {
        reply answer = perform(r, &q);
        CHECK(write(STDIN_FILENO, &answer, sizeof answer) == sizeof answer);
    }
    rig_close(r);
    exit(0);
}

/* A new program, since neither CUDA nor UCX survives a plain fork. */
static void open_in_child(rig *r)
{
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    char *argv[] = {"/proc/self/exe", CHILD_FLAG, NULL};
    CHECK(posix_spawn(&r->child, argv[0], &actions, NULL, argv, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    r->socket = sockets[0];
    exchange(r, &r->options, sizeof r->options, &r->self, sizeof r->self);
}

rig *rig_open(rig_options options)
{
    rig *r = xcalloc(1, sizeof *r);
    r->options = options;
    (options.in_child ? open_in_child : open_here)(r);
    return r;
}

void rig_close(rig *r)
{
    if (r->options.in_child) {
        close(r->socket);
        int status = 0;
        CHECK(!r->child || waitpid(r->child, &status, 0) == r->child);
        CHECK(status == 0);
    } else {
        transfer_close(r->transfer);
        r->backend->release(r->backend, r->store.base);
        r->backend->close(r->backend);
    }
    free(r);
}

void rig_signal(rig *r, int signal_number)
{
    CHECK(r->child > 0 && kill(r->child, signal_number) == 0);
    if (signal_number != SIGCONT)
        CHECK(waitpid(r->child, NULL, WUNTRACED) == r->child);
    if (signal_number == SIGKILL)
        r->child = 0;
}

void rig_expect(rig *r, uint64_t id, span pages)
{
    call(r, (request){.verb = EXPECT, .id = id, .pages = pages});
}

void rig_begin(rig *r, uint64_t id, const rig *receiver)
{
    call(r, (request){.verb = BEGIN, .id = id, .other = receiver->self});
}

void rig_send(rig *r, uint64_t id, span pages)
{
    call(r, (request){.verb = SEND, .id = id, .pages = pages});
}

void rig_send_last(rig *r, uint64_t id, span pages, size_t record_bytes)
{
    call(r, (request){.verb = SEND_LAST, .id = id, .pages = pages, .record_bytes = record_bytes});
}

void rig_cancel(rig *r, uint64_t id)
{
    call(r, (request){.verb = CANCEL, .id = id});
}

rig_event rig_next_event(rig *r, int timeout_ms)
{
    return call(r, (request){.verb = NEXT_EVENT, .timeout_ms = timeout_ms}).event;
}

rig_state rig_get_state(rig *r)
{
    return call(r, (request){.verb = GET_STATE}).state;
}

bool rig_holds(rig *r, span pages, const rig *origin, span from)
{
    return call(r, (request){.verb = HOLDS, .pages = pages, .from = from, .other = origin->self}).holds;
}
