#include "engine/step_arrays.h"

#include "base/macros.h"
#include "engine/sequence.h"

enum { ARRAY_ALIGN = 16 };

static void *carve(void *block, size_t *used, size_t count, size_t item_size)
{
    void *array = block ? (char *)block + *used : NULL;
    *used += ROUND_UP(count * item_size, ARRAY_ALIGN);
    return array;
}

step_inputs step_inputs_at(void *block, const step_shape *shape)
{
    size_t n_rows = step_shape_decode_rows(shape) + shape->n_prompt_rows;
    step_inputs in = {0};
    in.rules = carve(block, &in.fixed_bytes, step_shape_drawing_rows(shape), sizeof *in.rules);
    in.rule_bytes = in.fixed_bytes;
    in.chunks = carve(block, &in.fixed_bytes, shape->n_chunks, sizeof *in.chunks);
    int32_t **by_row[] = {&in.tokens, &in.next_tokens, &in.positions, &in.tables};
    for (size_t i = 0; i < COUNT_OF(by_row); i++)
        *by_row[i] = carve(block, &in.fixed_bytes, n_rows, sizeof(int32_t));
    in.group_tables = carve(block, &in.fixed_bytes, shape->n_groups, sizeof(int32_t));
    in.draft_limits = carve(block, &in.fixed_bytes, shape->n_groups, sizeof(int32_t));
    if (shape->has_shifts) {
        in.shifts = carve(block, &in.fixed_bytes, n_rows * ROPE_AXES, sizeof(int32_t));
        in.group_shifts = carve(block, &in.fixed_bytes, (size_t)shape->n_groups * ROPE_AXES, sizeof(int32_t));
    }
    int32_t **features[] = {&in.own_features, &in.next_features, &in.added_features};
    for (size_t i = 0; i < COUNT_OF(features) && shape->n_features; i++)
        *features[i] = carve(block, &in.fixed_bytes, n_rows, sizeof(int32_t));
    in.copied_from = carve(block, &in.fixed_bytes, shape->n_restored + shape->n_saved, sizeof(int32_t));
    in.copied_to = carve(block, &in.fixed_bytes, shape->n_restored + shape->n_saved, sizeof(int32_t));
    in.pages = carve(block, &in.fixed_bytes, 0, sizeof(int32_t));
    return in;
}

step_results step_results_at(void *block, const step_shape *shape)
{
    step_results out = {0};
    out.scores = carve(block, &out.bytes, step_shape_drawing_rows(shape), sizeof *out.scores);
    out.sampled = carve(block, &out.bytes, step_shape_drawing_rows(shape), sizeof(int32_t));
    out.drafts = carve(block, &out.bytes, (size_t)shape->n_drafts * shape->n_groups, sizeof(int32_t));
    return out;
}

/* Returns where the sequence's page table starts, after its state pages. */
static int32_t add_table(const step_inputs *in, int32_t *n_pages, const sequence *seq)
{
    for (size_t i = seq->state.pages.count; i-- > 0;)
        in->pages[(*n_pages)++] = seq->state.pages.items[i];
    int32_t table = *n_pages;
    memcpy(in->pages + table, seq->pages.items, seq->pages.count * sizeof *in->pages);
    *n_pages += (int32_t)seq->pages.count;
    return table;
}

static void fill_group(const step_inputs *in, int index, int group_rows, const step_group *group,
                       int32_t table)
{
    in->group_tables[index] = table;
    in->draft_limits[index] = group->draft_limit;
    if (in->shifts) {
        /* Drafts lie past every image, even if the group starts on the prompt's last token. */
        const prompt_image_vec *images = group->seq ? &group->seq->images : &(prompt_image_vec){0};
        images_shift_positions(images, group->first_position, group_rows,
                               in->shifts + index * group_rows * ROPE_AXES);
        images_shift_positions(images, group->first_position + 1, 1, in->group_shifts + index * ROPE_AXES);
    }
    for (int i = 0, row = index * group_rows; i < group_rows; i++, row++) {
        bool real = i < group->n_rows;
        in->tokens[row] = real ? group->tokens[i] : 0;
        in->next_tokens[row] = real ? group->next_token : 0;
        in->positions[row] = real ? group->first_position + i : NO_POSITION;
        in->tables[row] = table;
    }
}

/* Rows past the chunk's tokens are padding. */
static void fill_chunk(const step_inputs *in, int first_row, int n_rows, const step_chunk *chunk,
                       int32_t table)
{
    const sequence *seq = chunk->seq;
    if (in->shifts)
        images_shift_positions(&seq->images, chunk->first_position, n_rows,
                               in->shifts + first_row * ROPE_AXES);
    for (int i = 0, row = first_row; i < n_rows; i++, row++) {
        int position = chunk->first_position + i;
        bool real = i < chunk->n_tokens;
        in->tokens[row] = real ? seq->tokens.items[position] : 0;
        /* The last prompt position's draft row is written again by the step that draws the next token. */
        in->next_tokens[row] = real && position + 1 != seq->n_prompt ? seq->tokens.items[position + 1] : 0;
        in->positions[row] = real ? position : NO_POSITION;
        in->tables[row] = table;
    }
}

static const step_group *group_or_padding(const step *s, int index)
{
    static const step_group padding = {0};
    return index < (int)s->groups.count ? &s->groups.items[index] : &padding;
}

void step_inputs_fill_rules(const step_inputs *in, const step_shape *shape, const step *s)
{
    static const sample_rule unused = {.top_p = 1, .n_top_logprobs = -1};
    for (int index = 0, row = 0; index < shape->n_groups; index++) {
        const step_group *group = group_or_padding(s, index);
        for (int i = 0; i < shape->group_rows; i++, row++)
            in->rules[row] = i < group->n_rows ? group->rules[i] : unused;
    }
}

static void fill_copies(const step_inputs *in, const step_shape *shape, const step *s)
{
    for (int i = 0, restored = 0, saved = shape->n_restored; i < shape->n_chunks; i++) {
        const sequence_state *state = &s->chunks.items[i].seq->state;
        for (size_t page = 0; page < state->restored.count; page++, restored++) {
            in->copied_from[restored] = state->restored.items[page];
            in->copied_to[restored] = state->pages.items[page];
        }
        for (size_t page = 0; page < state->saved.count; page++, saved++) {
            in->copied_from[saved] = state->pages.items[page];
            in->copied_to[saved] = state->saved.items[page];
        }
    }
}

size_t step_inputs_fill(const step_inputs *in, const step_shape *shape, const step *s)
{
    int32_t n_pages = 0, n_prompt_rows = 0;
    step_inputs_fill_rules(in, shape, s);
    fill_copies(in, shape, s);
    for (int i = 0; i < shape->n_groups; i++) {
        const step_group *group = group_or_padding(s, i);
        fill_group(in, i, shape->group_rows, group, group->seq ? add_table(in, &n_pages, group->seq) : 0);
    }
    for (int i = 0, row = step_shape_drawing_rows(shape); i < (int)s->replays.count; i++) {
        const step_chunk *replay = &s->replays.items[i];
        int n_rows = ROUND_UP(replay->n_tokens, shape->group_rows);
        fill_chunk(in, row, n_rows, replay, add_table(in, &n_pages, replay->seq));
        row += n_rows;
    }
    for (int i = 0; i < shape->n_chunks; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        int32_t table = add_table(in, &n_pages, chunk->seq);
        in->chunks[i] = (prompt_chunk){n_prompt_rows, chunk->n_tokens, chunk->first_position, table};
        fill_chunk(in, step_shape_decode_rows(shape) + n_prompt_rows, chunk->n_tokens, chunk, table);
        n_prompt_rows += chunk->n_tokens;
    }
    return in->fixed_bytes + n_pages * sizeof *in->pages;
}

void step_results_read(const step_results *results, const step_shape *shape, step *s)
{
    for (size_t i = 0; i < s->groups.count; i++) {
        step_group *group = &s->groups.items[i];
        group->sampled = results->sampled + i * shape->group_rows;
        group->scores = results->scores + i * shape->group_rows;
        for (int draft = 0; draft < shape->n_drafts; draft++)
            group->drafts[draft] = results->drafts[draft * shape->n_groups + i];
    }
}
