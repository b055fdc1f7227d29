#include "router/parse/parser.h"

void parser_init(parser *p, const parse_rules *rules)
{
    *p = (parser){
        .rules = rules,
        .thought = {.state = rules->thought,
                    .open_token = rules->think_token,
                    .close_token = rules->end_think_token},
        .block = {.format = rules->format, .schemas = rules->schemas, .single_call = rules->single_call}};
}

void parser_free(parser *p)
{
    block_free(&p->block);
    buf_free(&p->pending);
    buf_free(&p->blanks);
    vec_free(&p->call_tokens);
}

bool parser_needs_token(const parser *p, int32_t id, const char *text, size_t length)
{
    const thought *t = &p->thought;
    bool may_reason = t->state == THOUGHT_POSSIBLE || t->state == THOUGHT_OPEN;
    return (may_reason && (id == t->open_token || id == t->close_token)) ||
           (p->rules->format && tool_format_mentions(p->rules->format, text, length));
}

bool parser_note_token(parser *p, int32_t id, const char *text, size_t length, size_t offset)
{
    if (p->rules->has_call_token && id == p->rules->call_token)
        vec_push(&p->call_tokens, offset);
    return thought_note_token(&p->thought, id, (cursor){text, text + length}, offset);
}

static bool may_call(const parser *p)
{
    return p->rules->format && !(p->rules->content_excludes_calls && p->has_content);
}

static void release_blanks(parser *p, pieces *out)
{
    pieces_add(out, PIECE_CONTENT, p->blanks.data, p->blanks.length);
    buf_truncate(&p->blanks, 0);
}

/* White space next to markup belongs to the markup, but indentation after a thought does not. */
static void say(parser *p, cursor text, pieces *out)
{
    bool after_thought = p->thought.state == THOUGHT_CLOSED && !p->has_content && !p->blanks.length &&
                         !p->rules->exact_content;
    while (text.at < text.end && (p->after_calls ? is_blank(*text.at) : after_thought && *text.at == '\n'))
        text.at++;
    const char *last = text.end;
    while (p->rules->format && last > text.at && is_blank(last[-1]))
        last--;
    if (last > text.at) {
        release_blanks(p, out);
        pieces_add(out, PIECE_CONTENT, text.at, (size_t)(last - text.at));
        p->has_content = true;
        p->after_calls = false;
    }
    if (last < text.end)
        buf_append(&p->blanks, last, (size_t)(text.end - last));
}

static verdict sees_opener(parser *p, cursor c)
{
    const tool_format *f = p->rules->format;
    size_t start = p->offset + (size_t)(c.at - p->pending.data);
    size_t lead = (size_t)(strstr(f->opener, f->token) - f->opener), n_seen = cursor_length(c);
    verdict v = cursor_take_exact(&c, f->opener);
    if (v == MATCH_NO || !p->rules->has_call_token || n_seen <= lead)
        return v;
    const size_t *offsets = p->call_tokens.items;
    size_t *next = &p->n_call_tokens_passed;
    while (*next < p->call_tokens.count && offsets[*next] < start + lead)
        ++*next;
    return *next < p->call_tokens.count && offsets[*next] == start + lead ? v : MATCH_NO;
}

/* Up to an opener. False when it needs more text. */
static bool read_content(parser *p, cursor *c, pieces *out)
{
    while (c->at < c->end) {
        const char *mark = may_call(p) ? memchr(c->at, *p->rules->format->opener, cursor_length(*c)) : NULL;
        say(p, (cursor){c->at, mark ? mark : c->end}, out);
        c->at = mark ? mark : c->end;
        verdict v = mark && may_call(p) ? sees_opener(p, *c) : MATCH_NO;
        if (v == MATCH_YES)
            p->block.state = BLOCK_OPENING;
        if (v != MATCH_NO)
            return v == MATCH_YES;
        if (mark)
            say(p, (cursor){mark, ++c->at}, out);
    }
    return false;
}

/* False when it needs more text. */
static bool read_block(parser *p, cursor *c, pieces *out)
{
    block *b = &p->block;
    block_read(b, c, out);
    if (b->state == BLOCK_REFUTED) {
        const char *opener = c->at;
        c->at += strlen(b->format->opener);
        say(p, (cursor){opener, c->at}, out);
        b->state = BLOCK_OUTSIDE;
    } else if (b->state == BLOCK_OUTSIDE) {
        /* Content that goes on after the calls needs the white space that preceded them. */
        if (!p->has_content)
            buf_truncate(&p->blanks, 0);
        p->after_calls = true;
    }
    return b->state == BLOCK_OUTSIDE;
}

static void read_pending(parser *p, pieces *out)
{
    if (!p->pending.length)
        return;
    cursor c = {p->pending.data, p->pending.data + p->pending.length};
    bool going = thought_read(&p->thought, &c, p->offset, out);
    while (going)
        going = p->block.state == BLOCK_OUTSIDE ? read_content(p, &c, out) : read_block(p, &c, out);
    size_t n_taken = (size_t)(c.at - p->pending.data);
    p->offset += n_taken;
    if (n_taken)
        buf_drop_front(&p->pending, n_taken);
}

void parser_push(parser *p, const char *text, size_t length, pieces *out)
{
    buf_append(&p->pending, text, length);
    read_pending(p, out);
}

bool parser_is_full(const parser *p)
{
    return p->block.state == BLOCK_FULL;
}

/* What is held outside a block is the start of an opener, but a lone "<" within a line is likelier text. */
static bool holds_markup(const parser *p)
{
    bool starts_line = !p->has_content || p->after_calls || strchr(buf_text(&p->blanks), '\n');
    return p->pending.length > (starts_line ? 0 : 1);
}

parse_result parser_finish(parser *p, bool cut, pieces *out)
{
    if (p->thought.state == THOUGHT_POSSIBLE)
        p->thought.state = THOUGHT_NONE;
    read_pending(p, out);
    bool outside = p->block.state == BLOCK_OUTSIDE;
    if (block_is_inside_call(&p->block) || (outside && cut && holds_markup(p)))
        return PARSED_CUT_CALL;
    if (outside) {
        const char *rest = buf_text(&p->pending);
        say(p, (cursor){rest, rest + p->pending.length}, out);
        if (!p->after_calls)
            release_blanks(p, out);
    }
    return p->block.n_calls ? PARSED_CALLS : PARSED_TEXT;
}
