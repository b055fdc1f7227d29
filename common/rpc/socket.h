/* What inboxes and links share. Private to this folder. */
#pragma once

#include "base/net.h"

/* A nanomsg socket with our settings, for an address like this one; or -1. */
int rpc_socket_open(int protocol, const net_address *address, error *err);

/* NN_RCVFD or NN_SNDFD. */
int rpc_socket_fd(int socket, int option);
