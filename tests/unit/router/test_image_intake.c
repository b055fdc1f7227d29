#include "router/image_intake.h"
#include "tests/unit/unit.h"

enum { N_REQUESTS = 40 }; /* more than there are threads */

typedef struct {
    api_reading reading;
    api_error error;
    image_job *job;
    int n_done;
    bool ok;
} request;

static void done(void *context, bool ok)
{
    request *r = context;
    r->n_done++;
    r->ok = ok;
    image_job_free(r->job);
}

static void start(image_intake *intake, request *r)
{
    static const api_endpoint ENDPOINT = {0};
    vec_push(&r->reading.reported.images.sources, (image_source){.url = json_string("data:,no picture")});
    r->job = image_job_start(intake, &(image_order){&ENDPOINT, &r->reading, 4096, &r->error, done, r, 1});
    assert_non_null(r->job);
}

/* The loop never runs here, so jobs past the first few stay queued. */
static void a_queued_job_ends_when_it_is_cancelled_and_a_begun_one_after_its_step(void **state)
{
    (void)state;
    struct event_base *base = event_base_new();
    const options flags = {0};
    const served_model model = {.config.vision.n_layers = 1};
    image_intake *intake = image_intake_create(base, &flags, &model, &(error){0});
    request *requests = xcalloc(N_REQUESTS, sizeof *requests);
    for (int i = 0; i < N_REQUESTS; i++)
        start(intake, &requests[i]);
    bool ended[N_REQUESTS];
    for (int i = 0; i < N_REQUESTS; i++)
        if ((ended[i] = image_job_cancel(requests[i].job)))
            image_job_free(requests[i].job);
    assert_false(ended[0]);
    assert_true(ended[N_REQUESTS - 1]);

    image_intake_free(intake);
    for (int i = 0; i < N_REQUESTS; i++) {
        assert_int_equal(requests[i].n_done, !ended[i]);
        assert_false(requests[i].ok);
        api_reading_free(&requests[i].reading);
    }
    free(requests);
    event_base_free(base);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_queued_job_ends_when_it_is_cancelled_and_a_begun_one_after_its_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
