#include "grammar/token_loader.h"

#include <pthread.h>

struct token_loader {
    pthread_t thread;
    bool joined;
    char *path;
    int vocab;
    token_index *index;
    error failure;
};

static void *load(void *self)
{
    token_loader *loader = self;
    tokenizer *t = tokenizer_load(loader->path, &loader->failure);
    if (t)
        loader->index = token_index_of(t, loader->vocab);
    tokenizer_free(t);
    return NULL;
}

token_loader *token_loader_start(const char *path, int vocab)
{
    token_loader *loader = xcalloc(1, sizeof *loader);
    loader->path = xstrdup(path);
    loader->vocab = vocab;
    CHECK(pthread_create(&loader->thread, NULL, load, loader) == 0);
    return loader;
}

const token_index *token_loader_wait(token_loader *loader, error *err)
{
    if (!loader->joined)
        pthread_join(loader->thread, NULL);
    loader->joined = true;
    *err = loader->failure;
    return loader->index;
}

void token_loader_free(token_loader *loader)
{
    if (!loader)
        return;
    token_loader_wait(loader, &(error){0});
    token_index_free(loader->index);
    free(loader->path);
    free(loader);
}
