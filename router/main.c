#include <unistd.h>

#include "base/log.h"
#include "router/router.h"

int main(int argc, char **argv)
{
    log_set_name("router");
    options o;
    error err;
    options_result parsed = options_parse(PROGRAM_ROUTER, argc, argv, &o, &err);
    if (parsed == OPTIONS_ANSWERED)
        return 0;
    router *r = parsed == OPTIONS_RUN ? router_open(&o, &err) : NULL;
    if (!r) {
        log_error("%s", err.message);
        return parsed == OPTIONS_RUN ? 1 : 2;
    }
    if (!router_run(r))
        _exit(0); /* without waiting for the threads that read requests */
    router_close(r);
    return 0;
}
