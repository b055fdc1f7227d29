#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/transition.h"
#include "tests/unit/unit.h"

enum { OPEN, CLOSED };

static const state_rule DOOR[] = {[OPEN] = {"open", TO(CLOSED)}, [CLOSED] = {"closed", 0}};

static void a_step_that_the_table_lacks_aborts_and_names_both_states(void **state)
{
    (void)state;
    assert_int_equal(transition(DOOR, OPEN, CLOSED), CLOSED);

    int log[2], status;
    assert_int_equal(pipe(log), 0);
    pid_t child = fork();
    if (!child) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        dup2(log[1], STDERR_FILENO);
        transition(DOOR, CLOSED, OPEN);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    char said[256] = "";
    assert_true(read(log[0], said, sizeof said - 1) > 0);
    assert_contains(said, "\"open\" may follow \"closed\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_that_the_table_lacks_aborts_and_names_both_states),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
