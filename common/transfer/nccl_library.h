/* The part of NCCL's interface that Baton uses. The library is loaded on demand, so neither building nor
 * starting needs it. */
#pragma once

#include "transfer/transfer.h"

enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7 }; /* of ncclResult_t */
enum { NCCL_UINT8 = 1 };                         /* of ncclDataType_t */

typedef struct nccl_comm nccl_comm;

typedef struct {
    char bytes[128];
} nccl_id;

/* ncclConfig_t as of 2.17. Later versions read as much as `size` and `version` say. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_blocks, max_blocks;
    const char *net_name;
} nccl_config;

#define NCCL_CONFIG_MAGIC 0xcafebeefu
enum { NCCL_CONFIG_VERSION = 21700 };

typedef struct {
    char name[TRANSFER_NAME_SIZE]; /* "nccl 2.28.9" */
    int (*get_unique_id)(nccl_id *id);
    int (*init_rank)(nccl_comm **comm, int n_ranks, nccl_id id, int rank, nccl_config *config);
    int (*get_async_error)(nccl_comm *comm, int *result);
    int (*abort)(nccl_comm *comm);
    int (*send)(const void *data, size_t count, int type, int peer, nccl_comm *comm, backend_stream *stream);
    int (*receive)(void *data, size_t count, int type, int peer, nccl_comm *comm, backend_stream *stream);
    int (*group_start)(void), (*group_end)(void);
    const char *(*error_string)(int result);
    const char *(*last_error)(nccl_comm *comm);
} nccl_library;

/* It stays loaded. `user` is the flag that needs it. */
bool nccl_library_load(nccl_library *library, const char *user, error *err);

/* Puts Baton's defaults into the environment, so no other thread may run. The user's variables win. */
void nccl_set_defaults(const transfer_config *config);
