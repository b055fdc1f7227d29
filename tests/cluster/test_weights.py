"""A router serves one set of weights, replies name it, and changing it fails no request."""

import json
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from cluster import (
    CHAT,
    COMPLETIONS,
    DATA,
    PATIENCE_S,
    TINY,
    Answer,
    Cluster,
    events,
    free_port,
    launch,
    start,
    user,
    wait_for,
)
from scrape import Scrape

STORY = user("Tell a story about the fox.", max_tokens=200, ignore_eos=True, temperature=1, seed=1, logprobs=True)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """tiny-v3 with a quarter of one matrix negated."""
    name = "model.layers.0.mlp.down_proj.weight"
    model = shutil.copytree(TINY, tmp_path_factory.mktemp("tuned") / "model")
    shard = model / json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]
    data = bytearray(shard.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    first, end = (header_end + offset for offset in json.loads(data[8:header_end])[name]["data_offsets"])
    signs = slice(first + (end - first) // 8 + 1, first + (end - first) * 3 // 8, 2)
    data[signs] = bytes(byte ^ 0x80 for byte in data[signs])
    shard.write_bytes(data)
    return model


@dataclass
class Roles:
    running: ExitStack

    def router(self, model: Path) -> Cluster:
        port = free_port()
        flags = ("--model", model, "--port", port, "--control-port", free_port(), "--served-model-name", "tiny")
        router = self.running.enter_context(launch("baton-router", *flags, port=port))
        wait_for(lambda: "serving" in router.log, "the router")
        return router

    def worker(self, model: Path, routers: list[Cluster], *flags: str) -> Cluster:
        """A decode worker, once each router has taken or refused it."""
        addresses = ",".join(router.json("/cluster")["control_address"] for router in routers)
        flags = ("--model", model, "--router", addresses, "--kv-tokens", 4096, "--threads", 1, *flags)
        worker = self.running.enter_context(launch("baton-decode", *flags))
        wait_for(lambda: all(verdict(router, worker) for router in routers), "the routers' verdicts")
        return worker


@pytest.fixture
def roles() -> Iterator[Roles]:
    with ExitStack() as running:
        yield Roles(running)


def verdict(router: Cluster, worker: Cluster) -> str | None:
    for known in router.json("/cluster")["workers"]:
        if known["pid"] == worker.process.pid and known["state"] != "connecting":
            return known.get("reason", known["state"])
    return None


def without_weights(folder: Path) -> Path:
    return shutil.copytree(TINY, folder, ignore=shutil.ignore_patterns("*.safetensors*"))


def test_a_router_without_weights_keeps_to_its_first_workers(roles: Roles, tuned: Path, tmp_path: Path) -> None:
    router = roles.router(without_weights(tmp_path / "model"))
    first = roles.worker(TINY, [router])
    served, wanted = router.json("/cluster")["weights"], router.ask(STORY)
    first.process.kill()
    wait_for(lambda: not router.workers(), "the worker's death")
    other = roles.worker(tuned, [router])
    assert f"and the router serves {served}" in verdict(router, other)
    assert router.call("/ready")[0] == 503
    roles.worker(TINY, [router])
    assert router.ask(STORY) == wanted
    assert "mixed" not in router.log and Scrape(router).text.count("baton_worker_info{") == 1


def test_a_router_with_only_a_commit_refuses_another_that_comes_first(roles: Roles, tmp_path: Path) -> None:
    own, other = (tmp_path / "snapshots" / (digit * 40) for digit in "12")
    router = roles.router(without_weights(own))
    worker = roles.worker(shutil.copytree(TINY, other), [router])
    assert f"its commit is {other.name}, and the router's is {own.name}" in verdict(router, worker)


def test_the_fingerprint_names_the_class_and_mixed_classes_are_logged(roles: Roles) -> None:
    def fingerprints() -> set[str]:
        with router.open(CHAT, user("Hi", max_tokens=4, stream=True, stream_options={"include_usage": True})) as stream:
            bodies = [*events(stream), router.json(COMPLETIONS, {"prompt": "Hi"})]
        return {body["system_fingerprint"] for body in bodies}

    router = roles.router(TINY)
    first = roles.worker(TINY, [router])
    [before] = fingerprints()
    roles.worker(TINY, [router], "--kv-dtype", "fp8")
    assert router.log.count("numeric classes are mixed") == 1
    first.process.kill()
    wait_for(lambda: len(router.workers()) == 1, "the worker's death")
    [after] = fingerprints()
    assert before != after
    assert before.split("_")[1] == after.split("_")[1] == router.json("/cluster")["weights"]


def test_a_rollout_of_new_weights_fails_no_request_and_mixes_none(roles: Roles, tuned: Path) -> None:
    def keep_asking() -> None:
        while not done.is_set():
            router = front
            answers[router.port].append(router.ask(STORY, stream=True))

    def retire_old_router(_: Answer) -> None:
        if not stopping.is_set():
            stopping.set()
            old.process.terminate()

    old, new = roles.router(TINY), roles.router(tuned)
    old_worker = roles.worker(TINY, [old, new])  # A router that has weights need not be kept from other workers.
    assert "its weights are" in verdict(new, old_worker)
    front, done, stopping = old, threading.Event(), threading.Event()
    before, answers = old.ask(STORY), {old.port: [], new.port: []}
    with ThreadPoolExecutor() as pool:
        load = pool.submit(keep_asking)
        try:
            new_worker = roles.worker(tuned, [old, new])
            assert "its weights are" in verdict(old, new_worker)
            wait_for(lambda: answers[old.port] or load.done(), "a reply on the old weights")
            front = new
            wait_for(lambda: answers[new.port] or load.done(), "a reply on the new weights")
            assert old.ask(STORY, retire_old_router, stream=True) == before
            assert old.process.wait(PATIENCE_S) == 0
            old_worker.process.terminate()
            assert old_worker.process.wait(PATIENCE_S) == 0
        finally:
            done.set()
        load.result()
    after = new.ask(STORY)
    assert after != before
    assert all(answer == before for answer in answers[old.port])
    assert all(answer == after for answer in answers[new.port])


def test_a_checkpoints_own_head_overrules_the_flag_that_ties_it(tmp_path: Path) -> None:
    model = shutil.copytree(DATA / "families/qwen3", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    answers = []
    for tied in (False, True):
        (model / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        with start("--prefill 0", model) as cluster:
            answers.append(cluster.ask({"prompt": [5, 9, 33, 70], "max_tokens": 4, "logprobs": 1}))
    assert answers[0] == answers[1]
