#include "base/random.h"

#include <sys/random.h>

#include "base/error.h"

uint64_t random_id(void)
{
    uint64_t id = 0;
    while (!id)
        CHECK(getentropy(&id, sizeof id) == 0);
    return id;
}
