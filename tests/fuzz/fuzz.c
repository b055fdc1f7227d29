#include "tests/fuzz/fuzz.h"

#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/vec.h"
#include "tests/unit/scratch.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static VEC(const fuzz_part *) parts;
static const fuzz_part *being_set_up;
static void *folder;

void fuzz_register(const fuzz_part *part)
{
    vec_push(&parts, part);
}

static const fuzz_part *take_part(text_span *input)
{
    char letter = (char)fuzz_take_byte(input);
    for (size_t i = 0; i < parts.count; i++)
        if (parts.items[i]->letter == letter)
            return parts.items[i];
    return NULL;
}

uint8_t fuzz_take_byte(text_span *input)
{
    if (!input->length)
        return 0;
    input->length--;
    return (uint8_t)*input->data++;
}

text_span fuzz_take_section(text_span *input)
{
    const char *cut = memmem(input->data, input->length, CUT, strlen(CUT));
    text_span section = {input->data, cut ? (size_t)(cut - input->data) : input->length};
    size_t taken = section.length + (cut ? strlen(CUT) : 0);
    *input = (text_span){input->data + taken, input->length - taken};
    return section;
}

uint64_t fuzz_hash(text_span input)
{
    uint64_t hash = 0;
    while (input.length)
        hash = random_at(hash, fuzz_take_byte(&input));
    return hash;
}

const char *fuzz_folder(void)
{
    return folder;
}

const char *fuzz_write(const char *name, text_span bytes)
{
    static char *path;
    free(path);
    path = xformat("%s/%s", fuzz_folder(), name);
    unlink(path);
    if (bytes.length)
        scratch_write(folder, name, bytes.data, bytes.length);
    return path;
}

json_t *fuzz_read_json(const char *path)
{
    return fixture_json(path);
}

bool fuzz_is_json(text_span text)
{
    json_error_t why;
    json_t *json = json_loadb(text.data, text.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
    bool parsed = json != NULL;
    json_decref(json);
    /* These are limits of jansson's, not of JSON's. */
    return parsed || json_error_code(&why) == json_error_numeric_overflow ||
           json_error_code(&why) == json_error_null_byte_in_key;
}

bool fuzz_equal(const buf *a, const buf *b)
{
    return a->length == b->length && memcmp(buf_text(a), buf_text(b), a->length) == 0;
}

void fuzz_seed(const buf *input)
{
    static int n_seeds;
    buf seed = {0};
    buf_append_byte(&seed, being_set_up->letter);
    buf_append(&seed, input->data, input->length);
    char *name = xformat("seeds/%d", n_seeds++);
    fuzz_write(name, span_of(&seed));
    for (text_span rest = span_of(input); being_set_up->mutate == mutate_json && rest.length;)
        mutate_json_learn(fuzz_take_section(&rest));
    free(name);
    buf_free(&seed);
}

void fuzz_seed_text(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    CHECK(length >= 0);
    for (char *at = text; (at = strchr(at, '`'));)
        *at = '"';
    fuzz_seed(&(buf){.data = text, .length = (size_t)length});
    free(text);
}

void fuzz_seed_json(const json_t *json, const char *rest)
{
    char *text = json_dumps(json, JSON_COMPACT | JSON_ENCODE_ANY);
    buf seed = {0};
    buf_format(&seed, "%s%s", text, rest);
    fuzz_seed(&seed);
    buf_free(&seed);
    free(text);
}

static void remove_folder(void)
{
    scratch_remove(&folder);
}

static bool names_a_file(int argc, char **argv)
{
    struct stat status;
    for (int i = 1; i < argc; i++)
        if (stat(argv[i], &status) == 0 && S_ISREG(status.st_mode))
            return true;
    return false;
}

/* The seeds become the last corpus, unless the arguments are inputs to replay. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    CHECK(scratch_create(&folder) == 0 && atexit(remove_folder) == 0);
    static VEC(char *) arguments;
    vec_append(&arguments, *argv, *argc);
    vec_push(&arguments, xformat("%s/seeds", fuzz_folder()));
    CHECK(mkdir(arguments.items[*argc], 0700) == 0);
    for (size_t i = 0; i < parts.count; i++)
        (being_set_up = parts.items[i])->setup();
    *argc += !names_a_file(*argc, *argv);
    *argv = arguments.items;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    text_span input = {(const char *)data, size};
    const fuzz_part *part = take_part(&input);
    if (part)
        part->run(input);
    return 0;
}

static text_span pick_section(text_span input, uint64_t *random)
{
    text_span chosen = input;
    for (uint32_t count = 1; input.length; count++) {
        text_span section = fuzz_take_section(&input);
        if (!random_below(random, count))
            chosen = section;
    }
    return chosen;
}

/* Most changes to the bytes of JSON or protobuf only test the library that decodes it. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    static buf changed;
    uint64_t random = seed;
    text_span input = {(const char *)data, size};
    const fuzz_part *part = take_part(&input);
    if (!part || !part->mutate || !random_below(&random, 4))
        return LLVMFuzzerMutate(data, size, max_size);
    text_span section = pick_section(input, &random);
    size_t start = (size_t)(section.data - (const char *)data), end = start + section.length;
    buf_truncate(&changed, 0);
    if (!part->mutate(section, &random, &changed) || size - section.length + changed.length > max_size)
        return LLVMFuzzerMutate(data, size, max_size);
    memmove(data + start + changed.length, data + end, size - end);
    memcpy(data + start, buf_text(&changed), changed.length);
    return size - section.length + changed.length;
}
