#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/unit/unit.h"

enum { NOBODY = 65534, HARD_LIMIT = 64 << 10 };

static bool may_lock_without_privilege(size_t bytes)
{
    pid_t child = fork();
    if (child == 0) {
        if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, HARD_LIMIT}) || (getuid() == 0 && setuid(NOBODY)))
            _exit(2);
        _exit(memory_allow_locking(bytes));
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) < 2);
    return WEXITSTATUS(status);
}

static void memory_may_be_locked_up_to_the_hard_limit(void **state)
{
    (void)state;
    assert_true(may_lock_without_privilege(HARD_LIMIT));
    assert_false(may_lock_without_privilege((size_t)4 << 30));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(memory_may_be_locked_up_to_the_hard_limit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
