/* TCP connections between every two ranks of a group. Private to this folder. */
#pragma once

#include "group/ranks.h"

/* One more than the channels: the lifeline carries a rank's heartbeats, its wish to stop, or its last words.
 */
enum { LIFELINE = N_RANK_CHANNELS, N_MESH_LINES };
enum { MESH_NO_LIMIT = -1 };

typedef struct {
    int rank, n_ranks;
    int (*fds)[N_MESH_LINES]; /* [n_ranks], -1 for itself */
} mesh;

/* Takes `config->listener`. Close it after a failure too. */
bool mesh_open(mesh *m, const ranks_config *config, error *err);
void mesh_close(mesh *m);

/* As ranks_exchange, of host memory. */
bool mesh_exchange(const mesh *m, int line, const rank_bytes *sends, const rank_bytes *receives,
                   int silence_ms, error *err);
