#include "backend/graph_chain.h"

#include "base/vec.h"

typedef struct {
    backend_graph *graph;
    host_work after; /* zeros in the last */
} chain_link;

struct graph_chain {
    VEC(chain_link) links;
    bool failed;
    error failure;
};

void graph_chain_begin(backend *b)
{
    CHECK(!b->recording);
    b->recording = xcalloc(1, sizeof *b->recording);
    b->graph_begin(b);
}

static void end_link(backend *b, host_work after)
{
    graph_chain *chain = b->recording;
    backend_graph *graph = b->graph_end(b, chain->failed ? &(error){0} : &chain->failure);
    chain->failed |= !graph;
    vec_push(&chain->links, (chain_link){.graph = graph, .after = after});
}

graph_chain *graph_chain_end(backend *b, error *err)
{
    graph_chain *chain = b->recording;
    end_link(b, (host_work){0});
    b->recording = NULL;
    if (!chain->failed)
        return chain;
    *err = chain->failure;
    graph_chain_free(b, chain);
    return NULL;
}

void graph_chain_call(backend *b, host_work work)
{
    if (!b->recording) {
        work.run(&work);
        return;
    }
    end_link(b, work);
    b->graph_begin(b);
}

void graph_chain_launch(backend *b, const graph_chain *chain)
{
    for (size_t i = 0; i < chain->links.count; i++) {
        const chain_link *link = &chain->links.items[i];
        b->graph_launch(b, link->graph);
        if (link->after.run)
            link->after.run(&link->after);
    }
}

void graph_chain_free(backend *b, graph_chain *chain)
{
    if (!chain)
        return;
    for (size_t i = 0; i < chain->links.count; i++)
        b->graph_release(b, chain->links.items[i].graph);
    vec_free(&chain->links);
    free(chain);
}
