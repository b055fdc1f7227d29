/* Sections: a header, the bytes after it, and perhaps an index. Without a header the bytes are the whole
 * file. A tensor that is found must lie within the file. */
#include "checkpoint/fingerprint.h"

#include "tests/fuzz/fuzz.h"

static void check_tensors(const safetensors *files, text_span header, text_span data)
{
    json_t *entries = json_loadb(header.data, header.length, 0, NULL), *entry;
    const char *name;
    json_object_foreach(entries, name, entry)
    {
        const json_t *shape = json_object_get(entry, "shape");
        size_t rank = json_array_size(shape);
        int n_rows = rank > 1 ? (int)json_integer_value(json_array_get(shape, 0)) : 0;
        int n_cols = (int)json_integer_value(json_array_get(shape, rank - 1));
        tensor t;
        if (n_rows < 0 || n_cols < 1 || !safetensors_find(files, name, n_rows, n_cols, &t, &(error){0}))
            continue;
        size_t bytes = (size_t)MAX(n_rows, 1) * n_cols * dtype_size(t.type);
        CHECK(memmem(data.data, data.length, t.data, bytes));
    }
    json_decref(entries);
}

static void run(text_span input)
{
    text_span header = fuzz_take_section(&input), data = fuzz_take_section(&input);
    buf file = {0};
    if (header.length)
        buf_append(&file, &(uint64_t){header.length}, sizeof(uint64_t));
    buf_append(&file, header.data, header.length);
    buf_append(&file, data.data, data.length);
    fuzz_write("model.safetensors.index.json", input);
    fuzz_write("model.safetensors", input.length ? (text_span){0} : span_of(&file));
    fuzz_write("shard", input.length ? span_of(&file) : (text_span){0});
    fuzz_write("config.json", (text_span){"{}", 2});
    error err = {0};
    safetensors *files = safetensors_open(fuzz_folder(), &err);
    CHECK(files || *err.message);
    if (files) {
        CHECK(fingerprint_weights(fuzz_folder(), NULL, files, &(weights_name){0}, &err));
        check_tensors(files, header, data);
        safetensors_close(files);
    }
    buf_free(&file);
}

static void setup(void)
{
    static const char FILE_TEXT[] =
        "{`__metadata__`:{`format`:`pt`},"
        "`a`:{`dtype`:`BF16`,`shape`:[2,2],`data_offsets`:[0,8]},"
        "`b`:{`dtype`:`F32`,`shape`:[1],`data_offsets`:[8,12]},"
        "`c`:{`dtype`:`I64`,`shape`:[],`data_offsets`:[12,20]}}" CUT "0123456789abcdefghij";
    fuzz_seed_text("%s", FILE_TEXT);
    fuzz_seed_text("%s" CUT "{`weight_map`:{`a`:`shard`,`b`:`shard`}}", FILE_TEXT);
    fuzz_seed_text(CUT "%c%c%c%c%c%c%c%c{}", 2, 0, 0, 0, 0, 0, 0, 0);
}

FUZZ_PART('s', setup, run, mutate_json)
