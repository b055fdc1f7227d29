#include "tokenizer/added.h"

#include "base/macros.h"
#include "tokenizer/unicode.h"

typedef struct added_node {
    uint64_t number; /* from 1; the root is 0 */
    added_token token;
    bool leads_to_control;
} node;

static uint64_t child_key(const node *parent, char byte)
{
    return (parent ? parent->number : 0) << 8 | (uint8_t)byte;
}

void added_set_put(added_set *set, text_span text, added_token token)
{
    node *at = NULL;
    for (size_t i = 0; i < text.length; i++) {
        uint64_t key = child_key(at, text.data[i]);
        if (!(at = idmap_get(&set->children, key))) {
            at = xmemdup(&(node){.number = set->nodes.count + 1, .token.id = NO_TOKEN}, sizeof *at);
            vec_push(&set->nodes, at);
            idmap_put(&set->children, key, at);
        }
        at->leads_to_control |= token.control;
    }
    CHECK(at);
    at->token = token;
    set->first_bytes[(uint8_t)text.data[0]] = true;
}

void added_set_free(added_set *set)
{
    for (size_t i = 0; i < set->nodes.count; i++)
        free(set->nodes.items[i]);
    vec_free(&set->nodes);
    idmap_free(&set->children);
}

/* The longest token that starts at byte `start`, or NULL. */
static const added_token *match_at(const added_set *set, text_span text, size_t start, size_t *end)
{
    const added_token *longest = NULL;
    const node *at = NULL;
    for (size_t i = start; i < text.length && (at = idmap_get(&set->children, child_key(at, text.data[i])));
         i++) {
        if (at->token.id != NO_TOKEN) {
            longest = &at->token;
            *end = i + 1;
        }
    }
    return longest;
}

int32_t added_set_find(const added_set *set, text_span text)
{
    size_t end = 0;
    const added_token *token = match_at(set, text, 0, &end);
    return token && end == text.length ? token->id : NO_TOKEN;
}

bool added_set_meets_control(const added_set *set, text_span text, size_t start)
{
    if (!set->first_bytes[(uint8_t)text.data[start]])
        return false;
    const node *at = NULL;
    for (size_t i = start; i < text.length; i++) {
        at = idmap_get(&set->children, child_key(at, text.data[i]));
        if (!at || !at->leads_to_control)
            return false;
        if (at->token.control)
            break;
    }
    return true;
}

static bool touches_word(text_span text, size_t start, size_t end)
{
    return (start > 0 && unicode_is_word(utf8_previous(text, &start))) ||
           (end < text.length && unicode_is_word(utf8_next(text, &end)));
}

static size_t skip_spaces_back(const added_walk *walk, size_t start)
{
    for (size_t at = start; at > walk->consumed && unicode_is_white(utf8_previous(walk->text, &at));)
        start = at;
    return start;
}

/* Tokens can match inside the spaces that an earlier one took, so the run's end is remembered. */
static size_t skip_spaces(added_walk *walk, size_t end)
{
    size_t at = walk->spaces_end = MAX(walk->spaces_end, end);
    while (at < walk->text.length && unicode_is_white(utf8_next(walk->text, &at)))
        walk->spaces_end = at;
    return walk->spaces_end;
}

int32_t added_walk_next(added_walk *walk, text_span *before)
{
    text_span text = walk->text;
    *before = (text_span){text.data + walk->consumed, text.length - walk->consumed};
    while (walk->searched < text.length) {
        size_t start = walk->searched++;
        if (!walk->set->first_bytes[(uint8_t)text.data[start]])
            continue;
        const added_token *token = match_at(walk->set, text, start, &walk->searched);
        if (!token || (token->single_word && touches_word(text, start, walk->searched)))
            continue;
        if (token->lstrip)
            start = skip_spaces_back(walk, start);
        before->length = start > walk->consumed ? start - walk->consumed : 0;
        walk->consumed = token->rstrip ? skip_spaces(walk, walk->searched) : walk->searched;
        return token->id;
    }
    return NO_TOKEN;
}
