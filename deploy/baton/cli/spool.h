/* Keeps a slow reader of standard output or error from holding this process up. The descriptor becomes a pipe
 * that refuses writes when it is full, and a thread copies its lines to where they were going. */
#pragma once

#include "base/error.h"

typedef struct spool spool;

/* The thread takes no signal. */
spool *spool_open(int fd, error *err);

/* Puts the descriptor back, and gives the reader a moment to take the rest. */
void spool_close(spool *s);
