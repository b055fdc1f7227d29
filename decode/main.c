#include "decode/scheduler.h"
#include "worker/worker.h"

int main(int argc, char **argv)
{
    return worker_main(&DECODE_ROLE, argc, argv);
}
