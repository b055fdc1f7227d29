/* How many streamed tokens a real router relays in a second of its own CPU time, the kernel's share included.
 * This process is both its decode worker, which only makes tokens up, and its clients. A step is one message
 * with one token for each stream. With one step ahead every token costs the router a write; with more, as
 * when it is saturated, it may write several at once.
 *
 * Usage: bench_relay BATON_ROUTER MODEL_DIR [STREAMS] */
#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/vec.h"
#include "router/api/served_model.h"
#include "rpc/rpc.h"

enum {
    MAX_STREAMS = 1000,
    N_ROUNDS = 5,
    N_STEPS = 512,
    PATIENCE_MS = 60000,
    TOKEN = 437 /* a whole word in most models */
};

typedef struct {
    pid_t router;
    int http_port, n_streams;
    rpc_inbox *inbox;
    rpc_link *link;
    Wire__Status status;
    served_model *model;
    char address[NET_TEXT_SIZE];
    int64_t reported_ms;
    bool pinged;
    VEC(uint64_t) ids;
    int sockets[MAX_STREAMS];
} rig;

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static int free_port(void)
{
    struct sockaddr_in address = loopback(0);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    close(fd);
    return ntohs(address.sin_port);
}

static void start_router(rig *r, const char *program, const char *model)
{
    char http[32], control[32], address[32];
    int control_port = free_port();
    r->http_port = free_port();
    snprintf(http, sizeof http, "--port=%d", r->http_port);
    snprintf(control, sizeof control, "--control-port=%d", control_port);
    snprintf(address, sizeof address, "127.0.0.1:%d", control_port);
    CHECK((r->router = fork()) >= 0);
    if (!r->router) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(program, program, "--model", model, http, control, NULL);
        perror(program);
        _exit(1);
    }
    CHECK((r->link = rpc_link_open(address, &(cluster_key){0}, &(error){0})));
}

static void tell(rig *r, Wire__ToRouter *message)
{
    message->worker = 1;
    CHECK(rpc_link_send(r->link, &message->base));
}

/* Keeps up the heartbeat, and notes the requests that have come. */
static void tend(rig *r, int wait_ms)
{
    if (clock_ms() - r->reported_ms >= RPC_HEARTBEAT_MS) {
        Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
        message.body_case = WIRE__TO_ROUTER__BODY_STATUS;
        message.status = &r->status;
        tell(r, &message);
        r->reported_ms = clock_ms();
        CHECK(waitpid(r->router, NULL, WNOHANG) == 0);
    }
    rpc_link_flush(r->link);
    poll(&(struct pollfd){.fd = rpc_inbox_fd(r->inbox), .events = POLLIN}, 1, wait_ms);
    for (Wire__ToWorker *m; (m = rpc_inbox_take(r->inbox, &wire__to_worker__descriptor));
         rpc_message_free(m)) {
        r->pinged = true;
        if (m->body_case == WIRE__TO_WORKER__BODY_GENERATE)
            vec_push(&r->ids, m->generate->id);
    }
}

static void open_streams(rig *r)
{
    char *body =
        xformat("{\"messages\":[{\"role\":\"user\",\"content\":\"Hi\"}],\"max_tokens\":%d,\"stream\":true}",
                N_ROUNDS * N_STEPS + 1);
    struct sockaddr_in address = loopback(r->http_port);
    for (int i = 0; i < r->n_streams; i++) {
        int fd = r->sockets[i] = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
        dprintf(fd,
                "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
                "Content-Length: %zu\r\n\r\n%s",
                strlen(body), body);
    }
    free(body);
    for (int64_t deadline_ms = clock_ms() + PATIENCE_MS; r->ids.count < (size_t)r->n_streams; tend(r, 100))
        CHECK(clock_ms() < deadline_ms);
}

static void send_step(rig *r, uint32_t index)
{
    static Wire__Output outputs[MAX_STREAMS], *listed[MAX_STREAMS];
    static int32_t token = TOKEN;
    for (int i = 0; i < r->n_streams; i++) {
        wire__output__init(listed[i] = &outputs[i]);
        outputs[i].id = r->ids.items[i];
        outputs[i].first_index = index;
        outputs[i].tokens = &token;
        outputs[i].n_tokens = 1;
    }
    Wire__Outputs body = WIRE__OUTPUTS__INIT;
    body.outputs = listed;
    body.n_outputs = r->n_streams;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_OUTPUTS;
    message.outputs = &body;
    tell(r, &message);
    while (rpc_link_has_backlog(r->link))
        tend(r, 1);
}

/* Each event's JSON ends a line. */
static void read_tokens(int fd, int n_tokens)
{
    char bytes[16384], previous = 0;
    while (n_tokens > 0) {
        CHECK(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS) == 1);
        ssize_t length = read(fd, bytes, sizeof bytes);
        CHECK(length > 0);
        for (ssize_t i = 0; i < length; previous = bytes[i++])
            n_tokens -= previous == '}' && bytes[i] == '\n';
    }
    CHECK(n_tokens == 0);
}

static double router_cpu_s(const rig *r)
{
    clockid_t clock;
    struct timespec used;
    CHECK(clock_getcpuclockid(r->router, &clock) == 0 && clock_gettime(clock, &used) == 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static double measure(rig *r, uint32_t first_index, int n_ahead)
{
    double start_s = router_cpu_s(r);
    for (uint32_t index = first_index; index < first_index + N_STEPS; tend(r, 0)) {
        for (int i = 0; i < n_ahead; i++)
            send_step(r, index++);
        /* The last stream's tokens come last, so this process seldom has to be woken. */
        for (int i = r->n_streams; i-- > 0;)
            read_tokens(r->sockets[i], n_ahead);
    }
    return (double)N_STEPS * r->n_streams / (router_cpu_s(r) - start_s);
}

static bool describe_worker(rig *r, const char *model, error *err)
{
    if (!(r->model = served_model_load(&(served_model_settings){.model = model}, err)) ||
        !(r->inbox = rpc_inbox_open("127.0.0.1", 0, &(cluster_key){0}, err)))
        return false;
    wire__status__init(&r->status);
    r->status.protocol = RPC_PROTOCOL;
    r->status.role = WIRE__ROLE__ROLE_DECODE;
    r->status.address = (char *)net_format(rpc_inbox_address(r->inbox), r->address);
    r->status.model = r->model->description;
    r->status.weights = r->model->weights.text;
    r->status.max_context = r->model->config.max_context;
    return true;
}

int main(int argc, char **argv)
{
    static rig r;
    error err = {"usage: bench_relay BATON_ROUTER MODEL_DIR [STREAMS, up to 1000]"};
    r.n_streams = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 256;
    if (argc < 3 || r.n_streams < 1 || r.n_streams > MAX_STREAMS || !describe_worker(&r, argv[2], &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    start_router(&r, argv[1], argv[2]);
    while (!r.pinged)
        tend(&r, 100);
    open_streams(&r);
    printf("Relaying to %d streams\n%12s %28s\n", r.n_streams, "steps ahead",
           "tokens a second of router CPU");
    for (int round = 0; round < N_ROUNDS; round++)
        printf("%12d %28.0f\n", 1 << round, measure(&r, round * N_STEPS, 1 << round));
    kill(r.router, SIGKILL);
    waitpid(r.router, NULL, 0);
    return 0;
}
