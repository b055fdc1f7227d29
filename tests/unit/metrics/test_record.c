#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "base/random.h"
#include "router/metrics/history.h"
#include "router/metrics/record.h"
#include "tests/unit/unit.h"

enum { N_PROMPT = 200, PREFILL_WORKER = 0xa, DECODE_WORKER = 0xd };

/* Metrics on a clock of their own, with one request at a time. */
typedef struct {
    metrics *metrics;
    cluster *cluster;
    int log[2];
    int64_t now_us;
    request_record *record;
    reply_usage usage;
    generation_route route;
} rig;

static int set_up(void **state)
{
    rig *r = *state = xcalloc(1, sizeof *r);
    assert_int_equal(pipe(r->log), 0);
    r->metrics =
        metrics_create(&(metrics_config){.model_name = "m", .max_context = 4096, .log_fd = r->log[1]});
    r->cluster = cluster_create(&(cluster_config){.model = "m"}, &(cluster_io){0});
    return 0;
}

static int tear_down(void **state)
{
    rig *r = *state;
    metrics_free(r->metrics);
    cluster_free(r->cluster);
    close(r->log[0]);
    close(r->log[1]);
    free(r);
    return 0;
}

static int64_t after_ms(rig *r, int64_t ms)
{
    return r->now_us += ms * 1000;
}

static void begin(rig *r, int n_choices)
{
    api_prompt prompt = {.tokens.count = N_PROMPT};
    api_request request = {.prompts = {.items = &prompt, .count = 1}, .n = n_choices};
    r->usage = (reply_usage){.prompt = N_PROMPT};
    r->record = record_begin(r->metrics, "id-1", "/path", &(tenant){.id = 1, .name = "search"}, r->now_us);
    record_generating(r->record, &request, after_ms(r, 1));
}

static void reach(rig *r, int64_t ms, attempt_milestone milestone, uint64_t prefill_worker)
{
    r->route = (generation_route){.decode = DECODE_WORKER, .prefill = prefill_worker};
    attempt_event event = {milestone, r->route, .predicted_tokens = 128};
    record_attempt(r->record, 0, &event, after_ms(r, ms));
}

static void speak(rig *r, int64_t ms, size_t choice, size_t n_tokens)
{
    Wire__Output output = WIRE__OUTPUT__INIT;
    r->usage.cached = output.cached_tokens = 64;
    r->usage.completion += n_tokens;
    r->usage.accepted_drafts += n_tokens - 1;
    record_output(r->record, choice, &output, r->route, &r->usage, after_ms(r, ms));
}

static void succeed(rig *r)
{
    record_finish(r->record, 0, ENDED_BY_MODEL, r->now_us);
    record_status(r->record, 200, NULL);
    record_end(r->record, r->now_us);
}

/* `labels` are those after model_name. */
static double sample(const rig *r, const char *name, const char *labels)
{
    buf text = {0};
    metrics_write_prometheus(r->metrics, r->cluster, (http_load){0}, true, &text);
    char *start = xformat("\n%s{model_name=\"m\"%s%s} ", name, *labels ? "," : "", labels);
    const char *found = strstr(text.data, start);
    CHECK(found);
    double value = strtod(found + strlen(start), NULL);
    free(start);
    buf_free(&text);
    return value;
}

#define assert_sample(r, name, labels, wanted) assert_float_equal(sample(r, name, labels), wanted, 1e-6)

static void assert_logged(const rig *r, const char *part)
{
    char line[PIPE_BUF] = {0};
    assert_true(read(r->log[0], line, sizeof line - 1) > 0);
    assert_contains(line, part);
}

static json_t *activity(const rig *r)
{
    buf text = {0};
    metrics_write_activity(r->metrics, r->cluster, &(tenant){.id = 1}, r->now_us, &text);
    json_t *root = json_loads(text.data, JSON_REJECT_DUPLICATES, NULL);
    assert_non_null(root);
    buf_free(&text);
    return root;
}

static void each_stage_gets_its_own_time(void **state)
{
    rig *r = *state;
    begin(r, 1);
    reach(r, 0, ATTEMPT_PLACED, 0);
    assert_sample(r, "vllm:num_requests_waiting", "", 1);
    reach(r, 20, ATTEMPT_COMPUTING, PREFILL_WORKER);
    assert_sample(r, "vllm:num_requests_running", "", 1);
    reach(r, 300, ATTEMPT_COMPUTED, PREFILL_WORKER);
    reach(r, 4, ATTEMPT_TRANSFERRED, PREFILL_WORKER);
    speak(r, 10, 0, 1);
    speak(r, 40, 0, 2);
    succeed(r);
    assert_logged(r, "\"read_ms\":1.000,\"queue_ms\":20.000,\"prefill_ms\":300.000,\"transfer_ms\":4.000,"
                     "\"decode_ms\":50.000,\"first_token_ms\":335.000,\"total_ms\":375.000}\n");
    assert_sample(r, "vllm:request_queue_time_seconds_sum", "", 0.020);
    assert_sample(r, "vllm:request_prefill_time_seconds_sum", "", 0.314);
    assert_sample(r, "vllm:request_decode_time_seconds_sum", "", 0.040);
    assert_sample(r, "vllm:request_time_per_output_token_seconds_sum", "", 0.020);
    assert_sample(r, "vllm:inter_token_latency_seconds_count", "", 1);
    assert_sample(r, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "position=\"0\"", 1);
    assert_sample(r, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "position=\"1\"", 0);
    assert_sample(r, "baton_cache_overpredicted_tokens_total", "", 128 - 64);
}

static void milestones_after_an_output_change_nothing(void **state)
{
    rig *r = *state;
    begin(r, 1);
    reach(r, 2, ATTEMPT_COMPUTING, 0);
    speak(r, 3, 0, 1);
    reach(r, 10, ATTEMPT_COMPUTING, 0);
    reach(r, 10, ATTEMPT_COMPUTED, 0);
    succeed(r);
    assert_logged(r, "\"queue_ms\":2.000,\"prefill_ms\":3.000,\"transfer_ms\":0.000,\"decode_ms\":20.000");
    assert_sample(r, "baton_stage_duration_seconds_count", "stage=\"transfer\"", 0);
}

static void an_output_that_overtakes_the_prefill_worker_still_names_it(void **state)
{
    rig *r = *state;
    begin(r, 1);
    reach(r, 0, ATTEMPT_PLACED, 0);
    r->route.prefill = PREFILL_WORKER;
    speak(r, 3, 0, 1);
    succeed(r);
    assert_logged(r, "\"prefill_worker\":\"000000000000000a\"");
    assert_sample(r, "baton_transfers_total", "", 1);
    assert_sample(r, "baton_stage_duration_seconds_count", "stage=\"transfer\"", 1);
}

static void a_failover_queues_again_and_counts_its_prompt_once(void **state)
{
    rig *r = *state;
    begin(r, 1);
    speak(r, 5, 0, 1);
    reach(r, 100, ATTEMPT_BROKE, 0);
    assert_sample(r, "vllm:num_requests_waiting", "", 1);
    reach(r, 7, ATTEMPT_COMPUTING, PREFILL_WORKER);
    speak(r, 30, 0, 1);
    succeed(r);
    assert_logged(r, "\"queue_ms\":12.000,\"prefill_ms\":30.000,\"transfer_ms\":0.000,\"decode_ms\":100.000");
    assert_sample(r, "baton_failovers_total", "cause=\"worker_lost\"", 1);
    assert_sample(r, "vllm:prompt_tokens_total", "", N_PROMPT);
    assert_sample(r, "vllm:time_to_first_token_seconds_count", "", 1);
    assert_sample(r, "vllm:inter_token_latency_seconds_sum", "", 0.137);
}

static void every_sequence_ends_once_whatever_befalls_it(void **state)
{
    rig *r = *state;
    uint64_t random = 7;
    size_t n_sequences = 0, n_tokens = 0;
    for (int i = 0; i < 1000; i++) {
        int n_choices = 1 + (int)(random_next(&random) % 3);
        begin(r, n_choices);
        for (uint64_t roll; (roll = random_next(&random)) % 8;) {
            if (roll & 8)
                reach(r, 1, (attempt_milestone)((roll >> 8) % (ATTEMPT_BROKE + 1)),
                      roll & PREFILL_WORKER << 16);
            else
                speak(r, 1, (roll >> 8) % n_choices, 1 + (roll >> 16) % 5);
        }
        if (i % 2)
            succeed(r);
        else
            record_end(r->record, r->now_us);
        n_sequences += n_choices;
        n_tokens += r->usage.completion;
    }
    assert_sample(r, "vllm:num_requests_waiting", "", 0);
    assert_sample(r, "vllm:num_requests_running", "", 0);
    assert_sample(r, "baton_stage_sequences", "stage=\"read\"", 0);
    assert_sample(r, "vllm:generation_tokens_total", "", n_tokens);
    assert_sample(r, "vllm:request_success_total", "finished_reason=\"stop\"", 500);
    assert_sample(r, "vllm:request_success_total", "finished_reason=\"error\"",
                  n_sequences - 500 - sample(r, "vllm:request_success_total", "finished_reason=\"abort\""));
}

static void a_log_that_nobody_reads_drops_whole_lines_and_blocks_nothing(void **state)
{
    rig *r = *state;
    const int n_requests = fcntl(r->log[0], F_GETPIPE_SZ) / 100;
    for (int i = 0; i < n_requests; i++)
        record_refusal(record_begin(r->metrics, "id", "/path", NULL, 0), &(api_error){.status = 429}, 0);
    int n_kept = n_requests - (int)sample(r, "baton_log_dropped_lines_total", "");
    assert_in_range(n_kept, 1, n_requests - 1);
    assert_int_equal(fcntl(r->log[0], F_SETFL, O_NONBLOCK), 0);
    for (char byte; read(r->log[0], &byte, 1) == 1;)
        n_kept -= byte == '\n';
    assert_int_equal(n_kept, 0);
    assert_sample(r, "baton_requests_total", "outcome=\"rejected\"", n_requests);
}

static void history_is_bounded_and_keeps_the_slowest_until_they_age(void **state)
{
    rig *r = *state;
    for (int i = 0; i < 3 * HISTORY_RECENT; i++) {
        begin(r, 1);
        speak(r, i == 30 ? 8999 : 1, 0, 1);
        succeed(r);
    }
    after_ms(r, HISTORY_SLOT_US / 1000);
    json_t *now = activity(r), *item;
    assert_int_equal(json_array_size(json_object_get(now, "recent")), HISTORY_RECENT);
    size_t i, n_slow = 0, n_tokens = 0;
    json_array_foreach(json_object_get(now, "slowest"), i, item) n_slow +=
        json_number_value(json_object_get(item, "first_token_ms")) == 9000;
    json_array_foreach(json_object_get(now, "slots"), i, item) n_tokens +=
        json_integer_value(json_object_get(item, "generated"));
    assert_int_equal(n_slow, 1);
    assert_int_equal(n_tokens, 3 * HISTORY_RECENT);

    after_ms(r, HISTORY_SLOTS * HISTORY_SLOT_US / 1000);
    json_t *later = activity(r);
    assert_int_equal(json_array_size(json_object_get(later, "slowest")), 0);
    json_array_foreach(json_object_get(later, "slots"), i, item) assert_true(json_is_null(item));
    json_decref(now);
    json_decref(later);
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIGGED(each_stage_gets_its_own_time),
        RIGGED(milestones_after_an_output_change_nothing),
        RIGGED(an_output_that_overtakes_the_prefill_worker_still_names_it),
        RIGGED(a_failover_queues_again_and_counts_its_prompt_once),
        RIGGED(every_sequence_ends_once_whatever_befalls_it),
        RIGGED(a_log_that_nobody_reads_drops_whole_lines_and_blocks_nothing),
        RIGGED(history_is_bounded_and_keeps_the_slowest_until_they_age),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
