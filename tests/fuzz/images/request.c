/* Sections: an API's number, and a body for a vision model. Placeholders must lie exactly where images do. */
#include "router/dialects/dialects.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_CONTEXT = 1024 };

static const api_endpoint *const ENDPOINTS[] = {&CHAT_ENDPOINT, &MESSAGES_ENDPOINT, &RESPONSES_ENDPOINT};

static served_model *model;

static void check_placeholders(const api_prompt *prompt)
{
    const prompt_image_vec *images = &prompt->images.placed;
    size_t next = 0;
    for (int at = 0; at < (int)prompt->tokens.count; at++) {
        bool in_image = next < images->count && at >= images->items[next].position;
        CHECK(in_image == (prompt->tokens.items[at] == model->config.vision.image_token));
        next += in_image && at + 1 == prompt_image_end(&images->items[next]);
    }
    CHECK(next == prompt->images.sources.count);
}

static void run(text_span input)
{
    text_span route = fuzz_take_section(&input);
    const api_endpoint *endpoint = ENDPOINTS[fuzz_take_byte(&route) % COUNT_OF(ENDPOINTS)];
    buf body = {0};
    buf_append(&body, input.data, input.length);
    api_reading reading = {0};
    api_error err = {0};
    if (api_endpoint_read(endpoint, model, &body, MAX_CONTEXT, &reading, &err) &&
        api_endpoint_place_images(endpoint, model, MAX_CONTEXT, &reading, &err))
        check_placeholders(api_reading_prompt(&reading));
    else
        CHECK(err.status / 100 == 4 && *err.text.message);
    api_reading_free(&reading);
    buf_free(&body);
}

#define PNG_HEADER "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1Pe"
#define URL "`data:image/png;base64," PNG_HEADER "`"
#define CHAT_PART "{`type`:`image_url`,`image_url`:{`url`:" URL ",`detail`:`low`}}"
#define BLOCK "{`type`:`image`,`source`:{`type`:`base64`,`data`:`" PNG_HEADER "`}}"
#define INPUT "{`type`:`input_image`,`image_url`:" URL "}"

static void setup(void)
{
    served_model_settings settings = {
        .model = "tests/data/vision/qwen3-vl", .max_images = 4, .image_memory_mib = 1};
    CHECK((model = served_model_load(&settings, &(error){0})));
    fuzz_seed_text("0" CUT "{`messages`:[{`role`:`user`,`content`:[" CHAT_PART ",`<|image_pad|>`]},"
                   "{`role`:`system`,`content`:`s`},{`role`:`assistant`,`content`:[`a`," CHAT_PART "]}],"
                   "`continue_final_message`:true}");
    fuzz_seed_text("1" CUT "{`messages`:[{`role`:`user`,`content`:[" BLOCK ",{`type`:`text`,`text`:`a`},"
                   "{`type`:`tool_result`,`tool_use_id`:`c`,`content`:[" BLOCK "]}]}]}");
    fuzz_seed_text("2" CUT "{`input`:[{`role`:`user`,`content`:[" INPUT "]},"
                   "{`type`:`function_call_output`,`call_id`:`c`,`output`:[" INPUT "]}]}");
}

FUZZ_PART('r', setup, run, mutate_json)
