/* What `baton up` asks of the machine. Call these while the process has one thread. */
#pragma once

/* Counts the GPUs that CUDA_VISIBLE_DEVICES leaves, in a process of its own: the driver is slow to start and
 * does not survive a fork. Returns a descriptor for host_finish_gpu_count, or -1 if there can be none. */
int host_begin_gpu_count(void);
int host_finish_gpu_count(int fd);
