#include "schedule/prompt_marks.h"

static void send_mark(const role_io *io, const sequence *seq, bool computed)
{
    Wire__PromptMark mark = WIRE__PROMPT_MARK__INIT;
    mark.id = seq->id;
    mark.computed = computed;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_PROMPT_MARK;
    message.prompt_mark = &mark;
    io->send(io->links, seq->link, &message);
}

void prompt_marks_before_step(const role_io *io, const step *s)
{
    for (size_t i = 0; i < s->chunks.count; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        if (chunk->first_position == chunk->seq->n_cached)
            send_mark(io, chunk->seq, false);
    }
}

void prompt_marks_after_step(const role_io *io, const step *s)
{
    for (size_t i = 0; i < s->chunks.count; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        if (chunk->first_position + chunk->n_tokens == chunk->seq->n_prompt)
            send_mark(io, chunk->seq, true);
    }
}
