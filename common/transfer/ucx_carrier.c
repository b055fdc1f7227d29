/* The carrier over UCX's active messages. A payload goes by rendezvous, so it moves only once the receiver
 * has named a buffer. Callbacks only queue work.
 *
 * An endpoint is closed only when UCX reports its failure. Closing one to a frozen peer would complete our
 * requests, yet not stop that peer's writes when it wakes. */
#include <poll.h>

#include "base/buf.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"
#include "base/vec.h"
#include "transfer/station.h"
#include "transfer/ucx_context.h"

/* Each message's header starts with its link. A greeting's goes on with a tag that proves the cluster token,
 * and the address to answer to. Nothing is read from a link that was not greeted so, and its random id is
 * known only to its two ends. */
enum { AM_GREETING, AM_MESSAGE };

enum { MAX_LINKS = 4096, MAX_PAUSE_US = 2000, CLOSE_WAIT_MS = 200, WARNING_INTERVAL_MS = 30000 };

typedef struct {
    uint64_t id;
    ucp_ep_h endpoint;
    ucs_status_t status;
} ucx_link;

typedef struct {
    uint64_t link;
    void *address;
    size_t length;
} greeting;

typedef struct {
    carrier carrier;
    ucp_context_h context;
    ucp_worker_h worker;
    int fd;
    hmac *mac;
    int64_t next_warning_ms;
    VEC(ucx_link) links;
    VEC(greeting) greetings;
    VEC(carrier_event) events;
    int n_operations;
    long pause_us;
} ucx;

/* A request that UCX has not completed. */
typedef struct {
    ucx *u;
    carrier_payload *payload; /* or NULL */
    uint8_t header[];
} operation;

static ucx_link *find_link(ucx *u, uint64_t id)
{
    for (size_t i = 0; i < u->links.count; i++) {
        if (u->links.items[i].id == id)
            return &u->links.items[i];
    }
    return NULL;
}

static operation *operation_create(ucx *u, carrier_payload *payload, size_t header_bytes)
{
    operation *op = xmalloc(sizeof *op + header_bytes);
    op->u = u;
    op->payload = payload;
    u->n_operations++;
    return op;
}

static void operation_end(operation *op, ucs_status_t status)
{
    if (op->payload) {
        const char *failure = status == UCS_OK ? NULL : ucs_status_string(status);
        vec_push(&op->u->events,
                 (carrier_event){.kind = CARRIER_MOVED, .payload = op->payload, .failure = failure});
    }
    op->u->n_operations--;
    free(op);
}

static void on_completed(void *request, ucs_status_t status, void *op)
{
    operation_end(op, status);
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, size_t length, void *op)
{
    (void)length;
    on_completed(request, status, op);
}

static ucp_request_param_t operation_params(operation *op)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .cb.send = on_completed,
                                 .user_data = op,
                                 .memory_type = op->payload && op->payload->on_device ? UCS_MEMORY_TYPE_CUDA
                                                                                      : UCS_MEMORY_TYPE_HOST};
}

/* UCX calls back only for what it could not finish at once. */
static void operation_posted(operation *op, ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result))
        operation_end(op, UCS_PTR_STATUS(result));
}

static void send_active_message(ucx *u, uint64_t link, unsigned kind, const void *header, size_t header_bytes,
                                carrier_payload *payload)
{
    operation *op = operation_create(u, payload, sizeof link + header_bytes);
    const ucx_link *l = find_link(u, link);
    if (!l || l->status != UCS_OK) {
        operation_end(op, UCS_ERR_CONNECTION_RESET);
        return;
    }
    memcpy(op->header, &link, sizeof link);
    memcpy(op->header + sizeof link, header, header_bytes);
    ucp_request_param_t params = operation_params(op);
    params.flags = payload ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
    operation_posted(op,
                     ucp_am_send_nbx(l->endpoint, kind, op->header, sizeof link + header_bytes,
                                     payload ? payload->data : NULL, payload ? payload->bytes : 0, &params));
}

static void ucx_send(carrier *c, uint64_t link, const void *header, size_t header_bytes,
                     carrier_payload *payload)
{
    send_active_message((ucx *)c, link, AM_MESSAGE, header, header_bytes, payload);
}

static void ucx_accept(carrier *c, void *offer, carrier_payload *into)
{
    ucx *u = (ucx *)c;
    operation *op = operation_create(u, into, 0);
    ucp_request_param_t params = operation_params(op);
    params.cb.recv_am = on_received;
    operation_posted(op, ucp_am_recv_data_nbx(u->worker, offer, into->data, into->bytes, &params));
}

static void ucx_decline(carrier *c, void *offer)
{
    ucp_am_data_release(((ucx *)c)->worker, offer);
}

/* With the receiver's address too, so that a greeting is good for one process only. */
static void hash_greeting(ucx *u, uint64_t link, const void *from, size_t from_bytes, const void *to,
                          size_t to_bytes)
{
    static const char PURPOSE[] = "KV greeting";
    uint64_t numbers[] = {link, from_bytes};
    hmac_add(u->mac, PURPOSE, sizeof PURPOSE);
    hmac_add(u->mac, numbers, sizeof numbers);
    hmac_add(u->mac, from, from_bytes);
    hmac_add(u->mac, to, to_bytes);
}

static ucs_status_t on_greeting(void *argument, const void *header, size_t header_bytes, void *data,
                                size_t bytes, const ucp_am_recv_param_t *params)
{
    (void)data, (void)bytes, (void)params;
    ucx *u = argument;
    greeting g;
    if (header_bytes <= sizeof g.link + sizeof(digest))
        return UCS_OK;
    const char *tag = (const char *)header + sizeof g.link, *address = tag + sizeof(digest);
    memcpy(&g.link, header, sizeof g.link);
    g.length = header_bytes - sizeof g.link - sizeof(digest);
    hash_greeting(u, g.link, address, g.length, u->carrier.address, u->carrier.address_length);
    if (hmac_verify(u->mac, tag)) {
        g.address = xmemdup(address, g.length);
        vec_push(&u->greetings, g);
    } else if (clock_ms() >= u->next_warning_ms) {
        u->next_warning_ms = clock_ms() + WARNING_INTERVAL_MS;
        log_warn("refusing KV from a sender whose cluster token is missing or different");
    }
    return UCS_OK;
}

static bool was_greeted(ucx *u, uint64_t link)
{
    for (size_t i = 0; i < u->greetings.count; i++) {
        if (u->greetings.items[i].link == link)
            return true;
    }
    return find_link(u, link) != NULL;
}

static ucs_status_t on_message(void *argument, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *params)
{
    ucx *u = argument;
    carrier_event event = {.kind = CARRIER_MESSAGE, .header_bytes = header_bytes - sizeof event.link};
    bool is_offer = params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    if (header_bytes < sizeof event.link || event.header_bytes > sizeof event.header ||
        is_offer != (bytes > 0))
        return UCS_OK;
    memcpy(&event.link, header, sizeof event.link);
    memcpy(event.header, (const char *)header + sizeof event.link, event.header_bytes);
    if (!event.link || !was_greeted(u, event.link))
        return UCS_OK;
    event.offer = is_offer ? data : NULL;
    event.offer_bytes = bytes;
    vec_push(&u->events, event);
    return is_offer ? UCS_INPROGRESS : UCS_OK;
}

static void on_endpoint_failed(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    ucx *u = argument;
    for (size_t i = 0; i < u->links.count; i++) {
        if (u->links.items[i].endpoint == endpoint)
            u->links.items[i].status = status;
    }
}

/* UCX reads an address without knowing its length, so ours start with a checksum of the rest. */
static bool address_is_whole(const char *address, size_t length)
{
    uint64_t checksum;
    if (length <= sizeof checksum)
        return false;
    memcpy(&checksum, address, sizeof checksum);
    return checksum == record_checksum(address + sizeof checksum, length - sizeof checksum);
}

static bool open_link(ucx *u, uint64_t id, const char *address, size_t length, error *err)
{
    if (!address_is_whole(address, length))
        return FAIL(err, "the peer's address is not a UCX address");
    if (u->links.count >= MAX_LINKS)
        return FAIL(err, "there are already %d peers", MAX_LINKS);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = (const ucp_address_t *)(address + sizeof(uint64_t)),
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_endpoint_failed, u}};
    ucx_link l = {.id = id};
    ucs_status_t status = ucp_ep_create(u->worker, &params, &l.endpoint);
    if (status != UCS_OK)
        return FAIL(err, "UCX cannot reach the peer: %s", ucs_status_string(status));
    vec_push(&u->links, l);
    return true;
}

static uint64_t ucx_connect(carrier *c, const void *address, size_t length, error *err)
{
    ucx *u = (ucx *)c;
    uint64_t link = random_id();
    if (!open_link(u, link, address, length, err))
        return 0;
    hash_greeting(u, link, c->address, c->address_length, address, length);
    digest tag = hmac_finish(u->mac);
    buf header = {0};
    buf_append(&header, &tag, sizeof tag);
    buf_append(&header, c->address, c->address_length);
    send_active_message(u, link, AM_GREETING, header.data, header.length, NULL);
    buf_free(&header);
    return link;
}

/* The endpoint that UCX makes for a caller reports no failures, so we make our own. */
static void answer_greetings(ucx *u)
{
    for (size_t i = 0; i < u->greetings.count; i++) {
        greeting g = u->greetings.items[i];
        error err;
        if (g.link && !find_link(u, g.link) && !open_link(u, g.link, g.address, g.length, &err))
            log_warn("cannot answer a KV sender: %s", err.message);
        free(g.address);
    }
    u->greetings.count = 0;
}

static void close_link(ucx *u, size_t index)
{
    ucp_ep_h endpoint = u->links.items[index].endpoint;
    vec_remove(&u->links, index);
    operation *op = operation_create(u, NULL, 0);
    ucp_request_param_t params = operation_params(op);
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    operation_posted(op, ucp_ep_close_nbx(endpoint, &params));
}

static void report_lost(ucx *u, uint64_t link, ucs_status_t status)
{
    vec_push(&u->events,
             (carrier_event){.kind = CARRIER_LOST, .link = link, .failure = ucs_status_string(status)});
}

static void close_failed_links(ucx *u)
{
    for (size_t i = u->links.count; i-- > 0;) {
        ucx_link l = u->links.items[i];
        if (l.status == UCS_OK)
            continue;
        report_lost(u, l.id, l.status);
        close_link(u, i);
    }
}

static bool progress(ucx *u)
{
    bool worked = ucp_worker_progress(u->worker) > 0;
    answer_greetings(u);
    close_failed_links(u);
    if (worked)
        u->pause_us = 0;
    return worked;
}

static bool ucx_poll(carrier *c, carrier_event *event)
{
    ucx *u = (ucx *)c;
    progress(u);
    if (!u->events.count)
        return false;
    *event = u->events.items[0];
    vec_remove(&u->events, 0);
    /* A message may outlive its sender: what it starts must end too. */
    if (event->kind == CARRIER_MESSAGE && !find_link(u, event->link))
        report_lost(u, event->link, UCS_ERR_CONNECTION_RESET);
    return true;
}

static void ucx_wait(carrier *c, int fd, int timeout_ms)
{
    ucx *u = (ucx *)c;
    if (progress(u) || u->events.count)
        return;
    struct pollfd fds[] = {{.fd = fd, .events = POLLIN}, {.fd = u->fd, .events = POLLIN}};
    if (ucp_worker_arm(u->worker) == UCS_OK) {
        poll(fds, COUNT_OF(fds), timeout_ms);
        return;
    }
    /* UCX has work that no descriptor will announce. Look again at once, then less and less often. */
    if (u->pause_us >= 16)
        ppoll(fds, 1, &(struct timespec){.tv_nsec = u->pause_us * 1000}, NULL);
    u->pause_us = MIN(2 * u->pause_us + 1, MAX_PAUSE_US);
}

static void drop_events(ucx *u)
{
    for (size_t i = 0; i < u->events.count; i++) {
        if (u->events.items[i].offer)
            ucx_decline(&u->carrier, u->events.items[i].offer);
    }
    u->events.count = 0;
}

static void ucx_close(carrier *c)
{
    ucx *u = (ucx *)c;
    if (u->worker) {
        int64_t deadline_ms = clock_ms() + CLOSE_WAIT_MS;
        do {
            while (u->links.count)
                close_link(u, 0);
            ucx_wait(c, -1, u->n_operations > 0);
            drop_events(u);
        } while ((u->n_operations || u->links.count) && clock_ms() < deadline_ms);
        ucp_worker_destroy(u->worker);
    }
    if (u->context)
        ucp_cleanup(u->context);
    vec_free(&u->links);
    vec_free(&u->greetings);
    vec_free(&u->events);
    hmac_free(u->mac);
    free(c->address);
    free(u);
}

static ucs_status_t set_handler(ucx *u, unsigned kind, ucp_am_recv_callback_t handler)
{
    ucp_am_handler_param_t params = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                   UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                   UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                     .id = kind,
                                     .cb = handler,
                                     .arg = u};
    return ucp_worker_set_am_recv_handler(u->worker, &params);
}

static ucs_status_t read_address(ucx *u)
{
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucs_status_t status = ucp_worker_query(u->worker, &attributes);
    if (status != UCS_OK)
        return status;
    uint64_t checksum = record_checksum(attributes.address, attributes.address_length);
    buf address = {0};
    buf_append(&address, &checksum, sizeof checksum);
    buf_append(&address, attributes.address, attributes.address_length);
    ucp_worker_release_address(u->worker, attributes.address);
    u->carrier.address = address.data;
    u->carrier.address_length = address.length;
    return UCS_OK;
}

static bool start_worker(ucx *u, error *err)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucs_status_t status = ucp_worker_create(u->context, &params, &u->worker);
    if (status == UCS_OK)
        status = ucp_worker_get_efd(u->worker, &u->fd);
    if (status == UCS_OK)
        status = set_handler(u, AM_GREETING, on_greeting);
    if (status == UCS_OK)
        status = set_handler(u, AM_MESSAGE, on_message);
    if (status == UCS_OK)
        status = read_address(u);
    return status == UCS_OK || FAIL(err, "cannot start a UCX worker: %s", ucs_status_string(status));
}

carrier *carrier_open_ucx(const transfer_config *config, error *err)
{
    ucx *u = xcalloc(1, sizeof *u);
    u->carrier = (carrier){.close = ucx_close,
                           .connect = ucx_connect,
                           .send = ucx_send,
                           .accept = ucx_accept,
                           .decline = ucx_decline,
                           .poll = ucx_poll,
                           .wait = ucx_wait};
    u->mac = hmac_create(&config->key.secret, sizeof config->key.secret);
    u->context = ucx_context_open(config, &u->carrier, err);
    if (u->context && start_worker(u, err))
        return &u->carrier;
    ucx_close(&u->carrier);
    return NULL;
}
