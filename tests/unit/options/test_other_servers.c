#include "tests/unit/unit.h"

#include <unistd.h>

#include "base/macros.h"
#include "options/flag_value.h"
#include "options/other_servers.h"

static error err;
static char logged[4096];

/* The arguments of `baton serve`, split at spaces. The result's strings last until the next call. */
static options_result serve(const char *line, options *o)
{
    static char copy[1024];
    char *argv[64];
    int argc = 0;
    snprintf(copy, sizeof copy, "serve %s", line);
    for (char *word = strtok(copy, " "); word; word = strtok(NULL, " "))
        argv[argc++] = word;
    FILE *log = tmpfile();
    int saved = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    options_result result = options_parse(PROGRAM_UP, argc, argv, o, &err);
    dup2(saved, STDERR_FILENO);
    close(saved);
    rewind(log);
    logged[fread(logged, 1, sizeof logged - 1, log)] = '\0';
    fclose(log);
    return result;
}

static options parsed(const char *line)
{
    options o;
    assert_ok(serve(line, &o) == OPTIONS_RUN, err);
    return o;
}

static void assert_refused(const char *line, const char *advice)
{
    options o;
    assert_int_equal(serve(line, &o), OPTIONS_INVALID);
    assert_contains(err.message, advice);
}

static void vllms_spellings_set_our_options(void **state)
{
    (void)state;
    options o =
        parsed("a/b -tp 4 -dp 2 --max-model-len 32K --gpu_memory_utilization=0.85 --max-num-seqs 8 "
               "--max-num-batched-tokens 1.5k --kv-cache-dtype fp8_e4m3 --tool-call-parser hermes "
               "--served-model-name x y --enforce-eager --no-enable-prefix-caching --load-format dummy "
               "--speculative-config {\"method\":\"qwen3_5_mtp\",\"num_speculative_tokens\":3} "
               "--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0 --disable-log-requests");
    assert_string_equal(o.model, "a/b");
    assert_true(o.tp == 4 && o.dp == 2 && o.n_decode == 1 && o.n_prefill == 0);
    assert_true(o.max_context == 32768 && o.memory_share == 0.85 && o.max_batch == 8 &&
                o.chunk_tokens == 1500);
    assert_true(o.kv_dtype == KV_DTYPE_FP8 && o.load_format == LOAD_RANDOM && o.draft_tokens == 3);
    assert_true(!o.graphs && !o.prefix_cache && !o.log_requests && o.max_images == 2);
    assert_string_equal(o.tool_format, "qwen3");
    assert_string_equal(o.served_model_name, "x,y");
    assert_string_equal(logged, "");
    assert_int_equal(parsed("m --max-model-len 9 --max-model-len -1").max_context, 0);
    assert_int_equal(parsed("m --max-num-seqs 10240").max_batch, 4096);
    assert_int_equal(parsed("m -tp 2 --kv-offloading-size 1.5 --kv-offloading-backend native").host_cache_mib,
                     1536);
    assert_int_equal(parsed("m --tp 2 --enable-hierarchical-cache --hicache-size 100").host_cache_mib,
                     190734);
    assert_int_not_equal(parsed("m --split always").n_prefill, 0);
}

static void dflash_and_dspark_are_block_drafters(void **state)
{
    (void)state;
    options o = parsed(
        "m -sc {\"method\":\"dflash\",\"model\":\"z/d\",\"revision\":\"v2\",\"num_speculative_tokens\":15}");
    assert_true(o.drafter == DRAFT_BY_BLOCK && o.draft_tokens == 15);
    assert_string_equal(o.draft_model, "z/d");
    assert_string_equal(o.draft_revision, "v2");
    assert_string_equal(parsed("m --speculative-config.model z/Qwen3-DFlash").draft_model, "z/Qwen3-DFlash");
    o = parsed("m --speculative-config.method dspark");
    assert_true(o.drafter == DRAFT_BY_BLOCK && !o.draft_model);
    o = parsed(
        "m --speculative-algorithm DFLASH --speculative-draft-model-path z/d --speculative-num-steps 1 "
        "--speculative-num-draft-tokens 16");
    assert_true(o.drafter == DRAFT_BY_BLOCK && o.draft_tokens == DRAFT_TOKENS_AUTO);
    assert_string_equal(o.draft_model, "z/d");
    assert_refused("m --speculative-algorithm EAGLE --speculative-draft-model-path z/d", "DFlash or DSpark");
    assert_refused("m --draft-model z/d --drafter lookup", "would go unused");
    assert_refused("m --draft-revision v2", "needs --draft-model");
}

static void a_disk_cache_that_would_go_unused_is_refused(void **state)
{
    (void)state;
    assert_refused("m --disk-cache /d --no-enable-prefix-caching", "would go unused");
    assert_refused("m --disk-cache-mib 64", "needs --disk-cache");
}

static void ngram_speculation_is_lookup(void **state)
{
    (void)state;
    options o = parsed("m -sc {\"method\":\"ngram\",\"num_speculative_tokens\":12,\"prompt_lookup_max\":4}");
    assert_true(o.drafter == DRAFT_BY_LOOKUP && o.draft_tokens == 12);
    assert_int_equal(parsed("m --speculative-config.model [ngram]").drafter, DRAFT_BY_LOOKUP);
    o = parsed(
        "m --speculative-algorithm NGRAM --speculative-num-steps 1 --speculative-ngram-match-type BFS");
    assert_true(o.drafter == DRAFT_BY_LOOKUP && o.draft_tokens == DRAFT_TOKENS_AUTO);
    assert_int_equal(parsed("m --speculative-algorithm NEXTN").drafter, DRAFT_BY_ANY);
    assert_refused("m --speculative-algorithm EAGLE3", "own MTP layer");
}

static void with_dp_attention_sglangs_tp_counts_every_gpu(void **state)
{
    (void)state;
    options o = parsed("--model-path m --enable-dp-attention --tp 16 --dp 16 --max-running-requests 512");
    assert_true(o.tp == 1 && o.dp == 16 && o.max_batch == 32);
    o = parsed("--model-path m --tp-size 8 --dp-size 2 --chunked-prefill-size 8192 --enable-dp-attention");
    assert_true(o.tp == 4 && o.dp == 2 && o.chunk_tokens == 4096);
    o = parsed("--model-path m --tp 2 --dp 2 --max-running-requests 512 --log-requests");
    assert_true(o.tp == 2 && o.dp == 2 && o.max_batch == 512);
    assert_refused("m --tp 4 --dp 8 --enable-dp-attention", "4 is not a multiple of --dp 8");
}

static void json_flags_take_an_object_or_its_members(void **state)
{
    (void)state;
    options o = parsed(
        "m --default-chat-template-kwargs.thinking=true --default-chat-template-kwargs.reasoning_effort "
        "high --hf-overrides {\"a\":1} --hf-overrides.text_config.b 2 --rope-scaling {\"factor\":4}");
    assert_string_equal(o.template_defaults, "{\"thinking\":true,\"reasoning_effort\":\"high\"}");
    assert_string_equal(o.hf_overrides,
                        "{\"a\":1,\"text_config\":{\"b\":2},\"rope_scaling\":{\"factor\":4}}");
    assert_refused("m --hf-overrides [1]", "expected a JSON object");
    assert_refused("m --hf-overrides {'a':1}", "expected a JSON object: ");
    assert_refused("m --hf-overrides.\xff.a 1", "UTF-8");
    assert_refused("m --port.a 1", "no members");
}

static void a_needless_flag_gets_a_line_that_the_log_level_can_hide(void **state)
{
    (void)state;
    parsed("--trust-remote-code m --dtype bfloat16 --attention_config.x=1 -O3 --no-enable-lora -pp 1");
    assert_contains(logged, "--trust-remote-code is not needed: Baton runs no code");
    size_t n_lines = 0;
    for (const char *c = logged; *c; c++)
        n_lines += *c == '\n';
    assert_int_equal(n_lines, 6);
    parsed("m --trust-remote-code --log-level WARNING");
    assert_string_equal(logged, "");
}

static void what_cannot_be_honoured_is_refused_with_advice(void **state)
{
    (void)state;
    assert_refused("m --pipeline-parallel-size 2",
                   "--pipeline-parallel-size: Baton has no pipeline parallelism; mul");
    assert_refused("m --dtype half", "use auto");
    assert_refused("m --enable-lora", "merge the adapter");
    assert_refused("m --speculative-config {\"model\":\"d\",\"num_speculative_tokens\":3}", "own MTP layer");
    assert_refused("m --speculative-config.method eagle3", "own MTP layer");
    assert_refused("m --enforce-eager=false", "takes no value");
    assert_refused("m --max-model-length 1", "did you mean --max-model-len?");
    assert_refused("--port 1", "MODEL is required");
    assert_refused("m --api-key one two", "--api-key takes one value");
}

static void vllms_variable_still_guards_the_server(void **state)
{
    (void)state;
    setenv("VLLM_API_KEY", "theirs", 1);
    assert_string_equal(parsed("m").api_key, "theirs");
    assert_string_equal(parsed("m --api-key ours").api_key, "ours");
    unsetenv("VLLM_API_KEY");
}

/* A spelling that two rows have would reach only the first. */
static void every_spelling_of_a_foreign_flag_reaches_its_own_row(void **state)
{
    (void)state;
    for (const flag *f = OTHER_SERVERS_FLAGS; f < OTHER_SERVERS_FLAGS + N_OTHER_SERVERS_FLAGS; f++) {
        char names[512], line[128];
        snprintf(names, sizeof names, "%s %s", f->name, f->also ? f->also : "");
        flag_word word;
        for (const char *list = names; f->type == FLAG_FOREIGN && flag_next_word(&list, &word);) {
            snprintf(line, sizeof line, "m %s%s %s", *word.name == '-' ? "" : "--", word.name,
                     f->shape ? "x" : "");
            if (f->refusal) {
                assert_refused(line, f->refusal);
            } else {
                parsed(line);
                assert_contains(logged, f->help);
            }
        }
    }
}

int main(void)
{
    clearenv();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(vllms_spellings_set_our_options),
        cmocka_unit_test(a_disk_cache_that_would_go_unused_is_refused),
        cmocka_unit_test(ngram_speculation_is_lookup),
        cmocka_unit_test(dflash_and_dspark_are_block_drafters),
        cmocka_unit_test(with_dp_attention_sglangs_tp_counts_every_gpu),
        cmocka_unit_test(json_flags_take_an_object_or_its_members),
        cmocka_unit_test(a_needless_flag_gets_a_line_that_the_log_level_can_hide),
        cmocka_unit_test(what_cannot_be_honoured_is_refused_with_advice),
        cmocka_unit_test(vllms_variable_still_guards_the_server),
        cmocka_unit_test(every_spelling_of_a_foreign_flag_reaches_its_own_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
