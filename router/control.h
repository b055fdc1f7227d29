/* Runs the cluster's state machine on real sockets and a real clock. Loop thread only. */
#pragma once

#include <event2/event.h>

#include "router/cluster/cluster.h"

typedef struct control control;

/* Listens for workers. */
control *control_open(struct event_base *base, const options *o, const cluster_config *config, error *err);
void control_close(control *c);

/* HOST:PORT, for people. */
const char *control_address(const control *c);
cluster *control_cluster(const control *c);

/* Catches up with messages and broken links now, as an idle router otherwise does only once a second. */
void control_refresh(control *c);
