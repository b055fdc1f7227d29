#include "base/transition.h"

#include "base/error.h"

int transition(const state_rule *machine, int from, int to)
{
    if (machine[from].successors & TO(to))
        return to;
    error rule;
    error_set(&rule, "\"%s\" may follow \"%s\"", machine[to].name, machine[from].name);
    check_failed(rule.message, __FILE__, __LINE__);
}
