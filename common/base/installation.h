/* Files that were built or installed with the running program. The caller frees each path. */
#pragma once

/* `name` is relative to the folder of the program's executable. */
char *installation_path(const char *name);

/* NULL in a build without CUDA. */
char *installation_cuda_module(void);
