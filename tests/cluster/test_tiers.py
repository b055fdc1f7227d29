"""Prompts that have left the pool come back from host memory or the disk, and give the same bits."""

import os
import random
import signal
from pathlib import Path

import pytest
from cluster import DATA, PAGE, TINY, Answer, Cluster, at_once, start, wait_for
from command import baton
from disks import hanging_disk
from references import QWEN3_5, sampled
from scrape import Scrape

N_PAGES = 5
SMALL = f"--prefill 0 --threads 2 --kv-tokens {(N_PAGES + 2) * PAGE}"
PROMPTS = [random.Random(seed).choices(range(3, 100), k=N_PAGES * PAGE + 9) for seed in range(3)]


def ask_all(cluster: Cluster, prompts: list[list[int]] = PROMPTS, **fields: str) -> list[Answer]:
    return [cluster.ask({"prompt": prompt}, max_tokens=6, ignore_eos=True, logprobs=2, **fields) for prompt in prompts]


def cached_pages(answers: list[Answer]) -> list[int]:
    return [answer.cached // PAGE for answer in answers]


@pytest.mark.parametrize(
    ("model", "flags"),
    [("tiny-v3", "--prefill 1 --split always"), ("deepseek-v4", "--tp 2")],
)
def test_evicted_prompts_come_back_from_host_memory_for_their_own_tenant(model: str, flags: str) -> None:
    with start(f"{SMALL} --host-cache-mib 64 {flags}", model=DATA / model) as cluster:
        cold = ask_all(cluster)
        warm = ask_all(cluster)
        assert warm == cold and cached_pages(warm) == [N_PAGES] * len(PROMPTS)
        assert cached_pages(ask_all(cluster, PROMPTS[:1], cache_salt="other")) == [0]
        wait_for(lambda: Scrape(cluster)("baton_tier_loaded_pages_total", tier="host") >= N_PAGES, "the report")


def test_the_disk_outlives_a_restart_and_damage_until_an_operator_flushes_it(tmp_path: Path) -> None:
    """Small chunks keep computing from overtaking the disk."""
    flags = f"{SMALL} --tp 2 --chunk-tokens 4 --disk-cache {tmp_path}/cache"
    model = DATA / "families/qwen3"
    with start(flags, model=model) as cluster:
        cold = ask_all(cluster)
    with start(flags, model=model) as cluster:
        warm = ask_all(cluster)
        assert warm == cold and cached_pages(warm) == [N_PAGES] * len(PROMPTS)
    files = sorted(tmp_path.glob("cache/*/*/*"))
    assert len(files) == 2 * N_PAGES * len(PROMPTS)
    for file in files[::2]:
        file.write_bytes(file.read_bytes()[:5000] + b"damage" + file.read_bytes()[5006:])
    with start(flags, model=model) as cluster:
        damaged = ask_all(cluster)
        assert damaged == cold and sum(cached_pages(damaged)) < N_PAGES * len(PROMPTS)
        wait_for(lambda: cluster.workers()[0]["disk_cache"]["failures"], "the report")
        assert baton("flush", "--url", cluster.url).returncode == 0
        wait_for(lambda: not list(tmp_path.glob("cache/*/*/*")), "the files to go")
        assert cached_pages(ask_all(cluster)) == [0] * len(PROMPTS)


def test_replies_go_on_while_the_disk_hangs_and_it_is_used_again_afterwards(tmp_path: Path) -> None:
    def disk() -> dict:
        return cluster.workers()[0]["disk_cache"]

    with hanging_disk(tmp_path) as (folder, server):
        flags = f"{SMALL} --disk-cache {folder}"
        with start(flags) as cluster:
            cold = ask_all(cluster)
        with start(flags) as cluster:
            wait_for(lambda: disk()["used"] == N_PAGES * len(PROMPTS), "the scan")
            server.send_signal(signal.SIGSTOP)
            computed = ask_all(cluster, PROMPTS[:2])
            assert computed == cold[:2] and cached_pages(computed) == [0, 0]
            wait_for(lambda: disk()["hung"] and "does not answer" in cluster.log, "the report")
            assert "hung" in baton("status", "--url", cluster.url).stdout.split()
            server.send_signal(signal.SIGCONT)
            wait_for(lambda: disk()["loaded"] and not disk()["hung"], "the disk to answer")
            assert ask_all(cluster) == cold
            server.send_signal(signal.SIGSTOP)
            ask_all(cluster, PROMPTS[:1], cache_salt="other")
            os.kill(cluster.workers()[0]["pid"], signal.SIGTERM)
            wait_for(lambda: "does not wait for it" in cluster.log, "the worker to exit")
            server.send_signal(signal.SIGCONT)  # Linux keeps a thread whose call the server had already taken.
            wait_for(lambda: "restarting it" in cluster.log and cluster.is_ready(1), "its successor")


def test_a_worker_starts_without_a_disk_that_hangs(tmp_path: Path) -> None:
    with hanging_disk(tmp_path) as (folder, server):
        server.send_signal(signal.SIGSTOP)
        with start(f"{SMALL} --tp 2 --disk-cache {folder}/cache") as cluster:
            assert ask_all(cluster) == ask_all(cluster)
            assert "runs without a disk cache" in cluster.log and not cluster.workers()[0]["disk_cache"]["total"]


@pytest.mark.parametrize("model", [TINY, QWEN3_5], ids=lambda path: path.name)
def test_a_preempted_reply_waits_in_host_memory(model: Path) -> None:
    """No prompt has a whole page, so only replies can be loaded."""
    requests = [sampled(seed, 60, 140) for seed in range(4)]
    with start(
        f"--prefill 0 --draft-tokens 3 --threads 1 --kv-tokens {8 * PAGE} --host-cache-mib 64", model
    ) as cluster:
        wanted = [cluster.ask(request) for request in requests]

        def some_came_back() -> float:
            assert at_once(cluster.ask, requests) == wanted
            return Scrape(cluster)("baton_tier_loaded_pages_total")

        wait_for(some_came_back, "a reply from host memory")


@pytest.mark.parametrize("model", ["families/qwen3-next", "families/gpt-oss"])
def test_a_shared_prefix_that_leaves_the_pool_between_uses_hits_from_its_third(model: str) -> None:
    def prompt(prefix_seed: int, seed: int) -> list[int]:
        shared = random.Random(prefix_seed).choices(range(3, 100), k=N_PAGES * PAGE + 9)
        return shared + random.Random(-seed).choices(range(3, 100), k=2 * PAGE)

    with start("--prefill 0 --threads 2 --kv-tokens 1024 --host-cache-mib 256", model=DATA / model) as cluster:
        for use in range(3):
            shared, *_ = ask_all(cluster, [prompt(other and 10 * use + other, use + 1) for other in range(7)])
        assert cached_pages([shared]) == [N_PAGES]
