#include "base/vec.h"
#include "tests/fuzz/fuzz.h"

/* A value, and its place in an object (with a key) or an array. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

typedef VEC(place) place_vec;

static const char EDGES[] = "[null, true, false, 0, 1, -1, 2, 7, 64, 255, 65536, 2147483647, 2147483648,"
                            "-2147483649, 9223372036854775807, -9223372036854775808, 0.5, -0.0, 1e-320, 1e39,"
                            "1e308, \"\", \"\\u0000\", \"\\ufdd0\", \"#\", [], [[]], [null], {}]";

static json_t *edges;
static place_vec learnt;

static void list_places(json_t *parent, place_vec *out)
{
    const char *key;
    size_t index;
    json_t *value;
    json_object_foreach(parent, key, value)
    {
        vec_push(out, (place){parent, value, key, 0});
        list_places(value, out);
    }
    json_array_foreach(parent, index, value)
    {
        vec_push(out, (place){parent, value, NULL, index});
        list_places(value, out);
    }
}

/* Walks down from the top, so that a long list does not draw all the changes. */
static place pick_place(json_t *parent, uint64_t *random)
{
    place p = {parent, NULL, NULL, 0};
    p.index = random_below(random, (uint32_t)(json_object_size(parent) + json_array_size(parent)));
    void *member = json_object_iter(parent);
    for (size_t i = 0; member && i < p.index; i++)
        member = json_object_iter_next(parent, member);
    p.key = json_object_iter_key(member);
    p.value = member ? json_object_iter_value(member) : json_array_get(parent, p.index);
    bool has_inside = json_is_object(p.value) || json_is_array(p.value);
    return has_inside && random_below(random, 4) ? pick_place(p.value, random) : p;
}

void mutate_json_learn(text_span section)
{
    static VEC(json_t *) roots;
    if (!edges)
        CHECK((edges = json_loads(EDGES, JSON_ALLOW_NUL, NULL)));
    vec_push(&roots, json_loadb(section.data, section.length, JSON_ALLOW_NUL, NULL));
    list_places(roots.items[roots.count - 1], &learnt);
}

/* NULL if the result is no value. */
static json_t *nudge(const json_t *value, uint64_t *random)
{
    if (json_is_integer(value))
        return json_integer((json_int_t)((uint64_t)json_integer_value(value) + random_below(random, 17) - 8));
    if (!json_is_string(value))
        return json_real(json_number_value(value) * 4 * random_unit(random_next(random)));
    char text[1024];
    size_t length = MIN(json_string_length(value), sizeof text);
    memcpy(text, json_string_value(value), length);
    return json_stringn(text, LLVMFuzzerMutate((uint8_t *)text, length, sizeof text));
}

static void put(place p, json_t *value)
{
    if (p.key)
        json_object_set_new(p.parent, p.key, value);
    else
        json_array_set_new(p.parent, p.index, value);
}

static void change(json_t *root, uint64_t *random)
{
    place p = pick_place(root, random), other = learnt.items[random_below(random, (uint32_t)learnt.count)];
    switch (p.value ? random_below(random, 8) : 0) {
    case 0:
    case 1:
        if (json_is_array(p.parent))
            json_array_insert_new(p.parent, p.index, json_deep_copy(p.value ? p.value : other.value));
        else
            json_object_set_new(p.parent, other.key, json_deep_copy(other.value));
        break;
    case 2:
        p.key ? json_object_del(p.parent, p.key) : json_array_remove(p.parent, p.index);
        break;
    case 3:
        put(p, json_deep_copy(random_below(random, 2) ? other.value : pick_place(root, random).value));
        break;
    case 4:
    case 5:
        put(p, json_deep_copy(json_array_get(edges, random_below(random, (uint32_t)json_array_size(edges)))));
        break;
    default:
        put(p, nudge(p.value, random));
    }
}

bool mutate_json(text_span section, uint64_t *random, buf *out)
{
    json_t *root = json_loadb(section.data, section.length, JSON_ALLOW_NUL, NULL);
    if (!root)
        return false;
    change(root, random);
    char *text = json_dumps(root, JSON_COMPACT);
    buf_append_text(out, text);
    free(text);
    json_decref(root);
    return true;
}
