#include "router/cluster/loans.h"

#include <inttypes.h>

#include "base/log.h"
#include "router/cluster/pairs.h"

static bool may_trade(const worker *a, const worker *b)
{
    return a != b && b->connected && !b->lost && a->kind == b->kind;
}

static worker *find_peer(const cluster *c, const worker *w, uint64_t id)
{
    worker *peer = id ? idmap_get(&c->workers_by_id, id) : NULL;
    return peer && may_trade(w, peer) ? peer : NULL;
}

static void send_refusal(cluster *c, worker *borrower, uint64_t lender, uint64_t id)
{
    Wire__LoanRefused body = WIRE__LOAN_REFUSED__INIT;
    body.id = id;
    body.peer = lender;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_LOAN_REFUSED;
    message.loan_refused = &body;
    cluster_send(c, borrower, &message);
}

static void on_loan(cluster *c, worker *borrower, const Wire__Loan *asked)
{
    worker *lender = find_peer(c, borrower, asked->peer);
    if (!lender || lender->backlogged) {
        send_refusal(c, borrower, asked->peer, asked->id);
        return;
    }
    Wire__Loan body = WIRE__LOAN__INIT;
    body.id = asked->id;
    body.peer = borrower->id;
    body.keys = asked->keys;
    body.transfer_address = borrower->status->transfer_address;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_LOAN;
    message.loan = &body;
    cluster_send(c, lender, &message);
}

static void on_refused(cluster *c, const worker *lender, const Wire__LoanRefused *refused)
{
    worker *borrower = find_peer(c, lender, refused->peer);
    if (borrower)
        send_refusal(c, borrower, lender->id, refused->id);
}

static void on_ended(const cluster *c, worker *borrower, const Wire__LoanEnded *ended)
{
    if (!*ended->failure || !find_peer(c, borrower, ended->lender)) {
        pair_forget(&borrower->failed_lenders, ended->lender);
        return;
    }
    int pause_s = pair_failed(&borrower->failed_lenders, ended->lender, ended->failure, c->now_ms);
    if (pause_s)
        log_warn("%s worker %016" PRIx64 " could not fetch cached pages from worker %016" PRIx64
                 ", and computes them instead for %d s: %s",
                 worker_role_name(borrower), borrower->id, ended->lender, pause_s, ended->failure);
}

static void send_bequest(cluster *c, worker *to, uint64_t testator, ProtobufCBinaryData keys, bool heir_left)
{
    Wire__Bequest body = WIRE__BEQUEST__INIT;
    body.testator = testator;
    body.keys = keys;
    body.heir_left = heir_left;
    Wire__ToWorker message = WIRE__TO_WORKER__INIT;
    message.body_case = WIRE__TO_WORKER__BODY_BEQUEST;
    message.bequest = &body;
    cluster_send(c, to, &message);
}

static void dismiss(cluster *c, worker *testator, bool heir_left)
{
    testator->heir = 0;
    send_bequest(c, testator, testator->id, (ProtobufCBinaryData){0}, heir_left);
}

/* A worker that has just started has the most, so in a rollout it takes the place of the one that leaves. */
static double room_to_inherit(const cluster *c, const worker *w)
{
    int n_bequests = 1;
    for (size_t i = 0; i < c->workers.count; i++)
        n_bequests += c->workers.items[i]->heir == w->id;
    const Wire__Pages *pages = w->status->pages;
    return pages ? (pages->free + pages->cached / 2.0) / n_bequests : 0;
}

/* Of the same role if there is one. */
static worker *choose_heir(const cluster *c, const worker *testator)
{
    worker *best = NULL;
    for (size_t i = 0; i < c->workers.count; i++) {
        worker *w = c->workers.items[i];
        if (!may_trade(testator, w) || !worker_is_ready(w) || !w->status->prefix_cache || w->backlogged ||
            pair_is_paused(&w->failed_lenders, testator->id, c->now_ms))
            continue;
        if (!best ||
            (worker_decodes(w) != worker_decodes(best) ? worker_decodes(w) == worker_decodes(testator)
                                                       : room_to_inherit(c, w) > room_to_inherit(c, best)))
            best = w;
    }
    return best;
}

static void on_bequest(cluster *c, worker *from, const Wire__Bequest *bequest)
{
    if (!bequest->keys.len) {
        worker *testator = find_peer(c, from, bequest->testator);
        if (testator && bequest->heir_left) /* Its Status may not have said so yet. */
            pair_failed(&from->failed_lenders, testator->id, "it is draining", c->now_ms);
        if (testator)
            dismiss(c, testator, bequest->heir_left);
        return;
    }
    worker *heir = choose_heir(c, from);
    if (heir) {
        from->heir = heir->id;
        send_bequest(c, heir, from->id, bequest->keys, false);
    } else {
        dismiss(c, from, false);
    }
}

bool loans_receive(cluster *c, worker *from, const Wire__ToRouter *message)
{
    if (message->body_case == WIRE__TO_ROUTER__BODY_LOAN)
        on_loan(c, from, message->loan);
    else if (message->body_case == WIRE__TO_ROUTER__BODY_LOAN_REFUSED)
        on_refused(c, from, message->loan_refused);
    else if (message->body_case == WIRE__TO_ROUTER__BODY_LOAN_ENDED)
        on_ended(c, from, message->loan_ended);
    else if (message->body_case == WIRE__TO_ROUTER__BODY_BEQUEST)
        on_bequest(c, from, message->bequest);
    else
        return false;
    return true;
}

void loans_leave(cluster *c, const worker *lost)
{
    for (size_t i = 0; i < c->workers.count; i++) {
        worker *w = c->workers.items[i];
        pair_forget(&w->failed_lenders, lost->id);
        if (!may_trade(lost, w))
            continue;
        send_refusal(c, w, lost->id, 0);
        if (w->heir == lost->id)
            dismiss(c, w, true);
    }
}
