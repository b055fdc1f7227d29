/* The plain queue model. A prefill worker's cache fills when a prompt arrives, and it computes the uncached
 * tokens at a fixed rate, in order of arrival. Transfer and decoding are free. */
#include "deploy/baton/sim/node.h"

typedef struct {
    node node;
    node *sink;
    double started_ms; /* on the prompt that it is computing */
    double free_ms;    /* when it will have computed them all */
} queue_node;

typedef struct {
    queue_node *worker;
    uint64_t id;
    int n_cached;
} job;

static void free_nothing(node *n)
{
    (void)n;
}

static void reserve(node *sink, const Wire__ToWorker *asked)
{
    Wire__Reserved reserved = WIRE__RESERVED__INIT;
    reserved.id = asked->generate->id;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_RESERVED;
    message.reserved = &reserved;
    node_send(sink, 0, &message);
}

static void wake_sink(node *sink)
{
    node_read_mail(sink, reserve);
}

static void report_sink(node *sink, status_report *out)
{
    out->status = sink->status;
}

node *sink_node_create(sim_world *w)
{
    static const node_type SINK = {wake_sink, report_sink, free_nothing};
    node *sink = xmalloc(sizeof *sink);
    node_open(sink, &SINK, w, WIRE__ROLE__ROLE_DECODE);
    sink->status.prefix_cache = false;
    sink->status.max_context++; /* a prompt may fill a prefill worker's pool */
    return sink;
}

static void answer(node *sink, const job *done)
{
    Wire__Output output = WIRE__OUTPUT__INIT;
    output.id = done->id;
    output.tokens = &(int32_t){0};
    output.n_tokens = 1;
    output.cached_tokens = done->n_cached;
    output.finish = WIRE__FINISH__FINISH_LENGTH;
    Wire__Outputs outputs = WIRE__OUTPUTS__INIT;
    outputs.outputs = (Wire__Output *[]){&output};
    outputs.n_outputs = 1;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_OUTPUTS;
    message.outputs = &outputs;
    node_send(sink, 0, &message);
}

static void finish(void *context)
{
    job *done = context;
    queue_node *q = done->worker;
    q->started_ms = q->node.world->agenda.now_ms;
    answer(q->sink, done);
    free(done);
}

/* Returns the prompt's cached tokens, and leaves all its pages cached. */
static int pass_through_cache(node *n, const Wire__Prefill *asked)
{
    sequence seq = {0};
    sequence_rules rules = node_rules(n);
    CHECK(sequence_init(&seq, &rules, asked->prompt, asked->n_prompt, asked->key_root.data,
                        asked->key_root.len, &(error){0}));
    CHECK(sequence_admit(&seq, n->pool, 0));
    sequence_advance(&seq, n->pool, seq.n_prompt);
    sequence_destroy(&seq, n->pool);
    return seq.n_cached;
}

static void enqueue(node *n, const Wire__ToWorker *message)
{
    queue_node *q = (queue_node *)n;
    agenda *a = &n->world->agenda;
    job *added = xmalloc(sizeof *added);
    *added = (job){q, message->prefill->id, pass_through_cache(n, message->prefill)};
    double work_ms =
        (double)(message->prefill->n_prompt - added->n_cached) * 1000 / n->world->settings->prefill_rate;
    if (q->free_ms <= a->now_ms)
        q->started_ms = q->free_ms = a->now_ms;
    q->free_ms += work_ms;
    n->busy_ms += work_ms;
    agenda_add(a, q->free_ms, finish, added);
    node_changed(n);
}

static void wake_queue(node *n)
{
    node_read_mail(n, enqueue);
}

static void report_queue(node *n, status_report *out)
{
    const queue_node *q = (queue_node *)n;
    double now_ms = n->world->agenda.now_ms, token_ms = 1000 / n->world->settings->prefill_rate;
    *out = (status_report){n->status, WIRE__PAGES__INIT, WIRE__RATES__INIT, WIRE__LOAD__INIT};
    out->status.rates = &out->rates;
    out->status.load = &out->load;
    out->rates.token_ms = (float)token_ms;
    if (now_ms < q->free_ms) {
        out->load.done_tokens = (uint64_t)((now_ms - q->started_ms) / token_ms);
        node_changed(n);
    }
}

void queue_node_create(sim_world *w, node *sink)
{
    static const node_type QUEUE = {wake_queue, report_queue, free_nothing};
    queue_node *q = xcalloc(1, sizeof *q);
    node_open(&q->node, &QUEUE, w, WIRE__ROLE__ROLE_PREFILL);
    q->sink = sink;
}
