/* The input is a data URL. Its file is never longer than base64 allows. */
#include "router/api/data_url.h"
#include "tests/fuzz/fuzz.h"

static void run(text_span input)
{
    buf file = {0};
    error err = {0};
    CHECK(data_url_decode(input.data, input.length, &file, &err) || *err.message);
    CHECK(file.length <= input.length * 3 / 4);
    buf_free(&file);
}

static void setup(void)
{
    fuzz_seed_text("data:image/png;base64,iVBORw0K\nGgo_-+/=");
}

FUZZ_PART('u', setup, run, NULL)
