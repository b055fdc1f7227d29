"""/metrics, /activity and the request log of a real cluster; the dashboard and the rules under a real Prometheus."""

import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from cluster import COMPLETIONS, PAGE, ROOT, Cluster, Json, events, free_port, start, user, wait_for
from command import baton
from scrape import Scrape, logged

MONITORING = ROOT / "deploy/monitoring"
STAGES = ("read", "queue", "prefill", "transfer", "decode")
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30000, "ignore_eos": True, "stream": True}

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not installed (Debian's package is prometheus)",
)


def prompt(topic: int, length: int) -> list[int]:
    return [10 + topic] + [20 + i % 200 for i in range(length - 1)]


def growth_since(cluster: Cluster, before: Scrape) -> Callable[..., float]:
    after = Scrape(cluster)
    return lambda name, **labels: after(name, **labels) - before(name, **labels)


@contextmanager
def frozen(worker: Json) -> Iterator[None]:
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker["pid"], signal.SIGCONT)


def test_counters_agree_with_usage(tiny: Cluster) -> None:
    wait_for(lambda: "Baton is ready" in tiny.log, "the end of baton up's own requests")
    before = Scrape(tiny)
    text = "Repeat: one two three four five six"
    cold, warm = (tiny.ask({"prompt": prompt(1, 3 * PAGE + 9)}, max_tokens=5, ignore_eos=True) for _ in range(2))
    answers = [cold, warm, tiny.ask(user(text), stream=True, stop=["e"]), tiny.ask(user(text), n=3, max_tokens=2)]
    grown = growth_since(tiny, before)
    assert grown("vllm:prompt_tokens_total") == sum(a.usage["prompt_tokens"] for a in answers)
    assert grown("vllm:generation_tokens_total") == sum(a.usage["completion_tokens"] for a in answers)
    assert grown("vllm:spec_decode_num_accepted_tokens_total") == sum(a.drafts[0] for a in answers)
    assert grown("vllm:spec_decode_num_draft_tokens_total") == sum(sum(a.drafts) for a in answers) > 0
    assert grown("vllm:prefix_cache_hits_total") == grown("baton_cache_predicted_hit_tokens_total") == warm.cached > 0
    assert grown("vllm:request_success_total", finished_reason="stop") == 1
    assert grown("vllm:request_success_total", finished_reason="length") == 5
    assert grown("vllm:time_to_first_token_seconds_count") == grown("baton_transfers_total") == 6
    assert grown("baton_requests_total", outcome="ok") == 4


def test_the_log_line_gives_route_counts_and_stages_but_no_text(tiny: Cluster) -> None:
    with tiny.open(COMPLETIONS, {"prompt": "a private matter", "max_tokens": 8}, **{"x-request-id": "line-1"}) as reply:
        usage = json.load(reply)["usage"]
    line = logged(tiny, "line-1")
    assert (line["path"], line["status"], line["outcome"]) == (COMPLETIONS, 200, "ok")
    assert all(line[f"{role}_worker"] == reply.getheader(f"x-baton-{role}") for role in ("prefill", "decode"))
    assert all(line[count] == usage[count] for count in ("prompt_tokens", "completion_tokens"))
    assert sum(line[f"{stage}_ms"] for stage in STAGES) == pytest.approx(line["total_ms"])
    assert tiny.json("/activity")["recent"][0] == line

    assert tiny.call(COMPLETIONS, {"prompt": "x", "model": "a private matter"}, **{"x-request-id": "line-2"})[0] == 404
    assert logged(tiny, "line-2")["outcome"] == "invalid"
    assert "private" not in tiny.log + json.dumps(tiny.json("/activity"))


def test_a_client_that_leaves_counts_as_cancelled_and_frees_the_gauges(tiny: Cluster) -> None:
    before = Scrape(tiny)
    with tiny.open(COMPLETIONS, ENDLESS, **{"x-request-id": "leaver"}) as reply:
        next(events(reply))
        wait_for(lambda: Scrape(tiny)("baton_decode_kv_usage_ratio") > 0, "held pages")
        assert Scrape(tiny)("vllm:num_requests_running") == 1
        assert [(r["id"], r["stage"]) for r in tiny.json("/activity")["running"]] == [("leaver", "decode")]
    assert logged(tiny, "leaver")["status"] == 499
    assert growth_since(tiny, before)("vllm:request_success_total", finished_reason="abort") == 1
    assert Scrape(tiny)("baton_stage_sequences") == 0


@pytest.mark.parametrize(("role", "n_waiting_tokens"), [("prefill", 300), ("decode", 0)])
def test_the_prefill_signal_counts_only_what_waits_for_prefill(tiny: Cluster, role: str, n_waiting_tokens: int) -> None:
    tiny.wait_until_clean()
    body = {"prompt": prompt(len(role), 300), "max_tokens": 1}
    with ThreadPoolExecutor() as pool, frozen(tiny.workers(role)[0]):
        answer = pool.submit(tiny.ask, body)
        wait_for(lambda: Scrape(tiny)("vllm:num_requests_waiting") == 1, "a waiting request")
        wait_for(lambda: Scrape(tiny)("baton_prefill_waiting_tokens") == n_waiting_tokens, "the signal")
    assert answer.result().finish
    wait_for(lambda: Scrape(tiny)("baton_prefill_waiting_tokens") == 0, "the signal to fall")


def test_counters_survive_the_death_of_workers() -> None:
    with start("--decode 2 --split always --threads 1") as cluster:
        cluster.ask(ENDLESS, max_tokens=1)
        wait_for(lambda: Scrape(cluster)("baton_transfer_bytes_total"), "the sender's report")
        workers = cluster.workers()
        with cluster.open(COMPLETIONS, ENDLESS, **{"x-request-id": "moved"}) as reply:
            before = Scrape(cluster)
            victims = [w for w in workers if w["id"] in dict(reply.getheaders()).values()]
            for worker in victims:
                os.kill(worker["pid"], signal.SIGKILL)
            wait_for(lambda: Scrape(cluster)("baton_lost_workers_total") == len(victims) == 2, "both losses")
            wait_for(lambda: cluster.is_ready(3), "new workers")
        line = logged(cluster, "moved")
        grown = growth_since(cluster, before)
        assert (
            line["failovers"]
            == grown("baton_failovers_total")
            >= grown("baton_failovers_total", cause="worker_lost")
            > 0
        )
        shared = {name for name, labels, _ in before.samples if name.endswith("_total") and "worker" not in labels}
        assert all(grown(name) >= 0 for name in shared)
        assert grown("vllm:prompt_tokens_total") == 0


def test_only_the_metrics_are_open_to_those_without_a_key() -> None:
    with start('--prefill 0 --api-key sesame --log-requests off --served-model-name a"b\\c') as cluster:
        assert cluster.call("/activity")[0] == cluster.call(COMPLETIONS, ENDLESS)[0] == 401
        cluster.ask({"prompt": [5]}, max_tokens=1)
        scrape = Scrape(cluster)
        assert scrape("baton_requests_total", outcome="unauthorized", model_name=r"a\"b\\c") == 1
        assert scrape("baton_stage_duration_seconds_count", stage="transfer") == 0
        assert [r["prefill_worker"] for r in cluster.json("/activity")["recent"] if r["choices"]] == [None]
        assert '"outcome"' not in cluster.log


def test_the_manual_lists_exactly_the_metrics_that_exist(tiny: Cluster) -> None:
    manual = (ROOT / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"`((?:vllm:|baton_|process_)\w+)`", manual))
    assert listed == set(re.findall(r"^# TYPE (\S+)", Scrape(tiny).text, re.MULTILINE))


def promtool(*arguments: object, text: str = "") -> subprocess.CompletedProcess:
    return subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True, check=False)


@needs_prometheus
def test_promtool_objects_only_to_the_colons_in_vllms_names(tiny: Cluster) -> None:
    result = promtool("check", "metrics", text=Scrape(tiny).text)
    complaints = (result.stdout + result.stderr).strip().splitlines()
    assert complaints
    assert [c for c in complaints if not re.fullmatch(r"vllm:\w+ metric names should not contain ':'", c)] == []


@needs_prometheus
def test_the_alert_rules_pass_their_own_tests() -> None:
    for command in (("check", "rules", "alerts.yaml"), ("test", "rules", "alerts.test.yaml")):
        result = promtool(*command[:2], MONITORING / command[2])
        assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def prometheus(cluster: Cluster, folder: Path) -> Iterator[Callable[[str], list[Json]]]:
    """Scrapes the cluster. Yields a function that evaluates a query."""
    job = {"job_name": "baton", "static_configs": [{"targets": [f"127.0.0.1:{cluster.port}"]}]}
    (folder / "config.yaml").write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression: str) -> list[Json]:
        with direct.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}") as reply:
            return json.load(reply)["data"]["result"]

    def has_scraped() -> bool:
        assert server.poll() is None, "prometheus has exited"
        with suppress(OSError):
            return bool(query("baton_build_info"))
        return False

    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=folder) as server:
        try:
            wait_for(has_scraped, "the first scrape")
            yield query
        finally:
            server.kill()


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_rules_finds_data(tiny: Cluster, tmp_path: Path) -> None:
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    selectors = re.findall(r"(?:baton_|vllm:)\w+(?:\{.*?\})?", (MONITORING / "alerts.yaml").read_text())
    variables = {
        "$__rate_interval": "10m",
        "$namespace": ".*",
        "$job": "baton",
        "$model": tiny.json("/cluster")["model"],
    }
    with prometheus(tiny, tmp_path) as query:
        load = "--requests 8 --concurrency 2 --prefix-tokens 128 --input-tokens 32 --output-tokens 16"
        assert baton("bench", "--url", tiny.url, *load.split()).returncode == 0
        wait_for(lambda: query("increase(baton_transfer_bytes_total[10m]) > 0"), "the sender's report")
        wait_for(lambda: query('increase(baton_requests_total{outcome="ok"}[10m]) >= 8'), "a scrape after the load")
        for expression in expressions + selectors:
            results = query(re.sub(r"\$\w+", lambda name: variables[name[0]], expression))
            assert results and all(result["value"][1] != "NaN" for result in results), expression
