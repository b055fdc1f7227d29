/* Jinja resolves names before it runs anything. When the top level's first use of a name is to assign it,
 * outside any `if`, the template never sees a variable of that name, not even in an earlier loop or macro. */
#include "base/macros.h"
#include "router/template/syntax.h"

typedef struct {
    runtime *rt;
    bool *seen, *shadowed;
} survey;

static void visit(survey *s, const node *n, bool is_conditional);

static void visit_target(survey *s, const node *target, bool is_conditional)
{
    if (target->kind == NODE_NAME && !s->seen[target->symbol])
        s->shadowed[target->symbol] = !is_conditional;
    if (target->kind == NODE_NAME)
        s->seen[target->symbol] = true;
    visit(s, target->left, is_conditional);
    for (const node *part = target->list; part; part = part->next)
        visit_target(s, part, is_conditional);
}

/* Visits `n` and the nodes after it, but not the blocks that have a scope of their own. */
static void visit(survey *s, const node *n, bool is_conditional)
{
    runtime_enter(s->rt);
    for (; n; n = n->next) {
        s->rt->line = n->line;
        if (n->kind == NODE_NAME) {
            s->seen[n->symbol] = true;
        } else if (n->kind == NODE_SET || n->kind == NODE_FOR) {
            visit(s, n->right, is_conditional);
            if (n->kind == NODE_SET)
                visit_target(s, n->left, is_conditional);
        } else if (n->kind == NODE_WITH) {
            visit(s, n->list, true);
        } else if (n->kind != NODE_CAPTURE && n->kind != NODE_MACRO) {
            const node *children[] = {n->condition, n->left, n->right, n->list, n->body, n->otherwise};
            for (size_t i = 0; i < COUNT_OF(children); i++)
                visit(s, children[i], true);
        }
    }
    runtime_leave(s->rt);
}

const bool *syntax_find_shadowed(runtime *rt, const node *body, size_t n_symbols)
{
    bool *flags = memset(runtime_alloc(rt, 2 * n_symbols), 0, 2 * n_symbols);
    visit(&(survey){rt, flags + n_symbols, flags}, body, false);
    return flags;
}
