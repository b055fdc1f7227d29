/* Reads the key file and the certificate again on SIGHUP, and when they change. What cannot be read stays as
 * it was. Loop thread only. */
#pragma once

#include "router/service.h"

typedef struct reloader reloader;

/* Before the files are first read, so that no change is missed. `s` needs only its options and its loop. */
reloader *reloader_create(service *s);
void reloader_free(reloader *r);
