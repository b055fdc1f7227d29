/* What the fuzzers share. A fuzzer is one or more parts, and an input's first byte picks the part that gets
 * the rest. A part states what must hold with CHECK. Fuzzers run from the project's root. */
#pragma once

#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/random.h"
#include "base/utf8.h"

/* Between the sections of an input. */
#define CUT "\xff\xfe\xfd"

typedef struct {
    char letter;
    void (*setup)(void); /* once; gives the seeds */
    void (*run)(text_span input);
    /* NULL, or appends a changed copy of a section, or returns false to leave the input to libFuzzer. */
    bool (*mutate)(text_span section, uint64_t *random, buf *out);
} fuzz_part;

void fuzz_register(const fuzz_part *part);

#define FUZZ_PART(...)                                                                                       \
    __attribute__((constructor)) static void register_part(void)                                             \
    {                                                                                                        \
        static const fuzz_part PART = {__VA_ARGS__};                                                         \
        fuzz_register(&PART);                                                                                \
    }

void fuzz_seed(const buf *input);

/* In `format` and what it quotes, ` stands for ". */
void fuzz_seed_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* `json` may be any value, and `rest` follows it. */
void fuzz_seed_json(const json_t *json, const char *rest);

/* These take from the front of the input, and give 0 or nothing at its end. */
uint8_t fuzz_take_byte(text_span *input);
text_span fuzz_take_section(text_span *input);

/* A seed for pseudo-random choices, so that an input always takes the same course. */
uint64_t fuzz_hash(text_span input);

/* A folder that lasts as long as the process. */
const char *fuzz_folder(void);

/* Replaces a file in that folder, or with no bytes removes it. The path is valid until the next call. */
const char *fuzz_write(const char *name, text_span bytes);

/* The caller owns the result. */
json_t *fuzz_read_json(const char *path);

bool fuzz_is_json(text_span text);
bool fuzz_equal(const buf *a, const buf *b);

static inline text_span span_of(const buf *b)
{
    return (text_span){buf_text(b), b->length};
}

/* Changes one value or member, with material from the JSON in the seeds. */
bool mutate_json(text_span section, uint64_t *random, buf *out);
void mutate_json_learn(text_span section);

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
