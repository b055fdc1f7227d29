#include "prefill/scheduler.h"
#include "worker/worker.h"

int main(int argc, char **argv)
{
    return worker_main(&PREFILL_ROLE, argc, argv);
}
