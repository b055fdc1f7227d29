"""--transport. What needs a GPU runs with BATON_TEST_FLAGS='--device cuda', on one GPU or more."""

import os
import re
import signal
from collections.abc import Iterator

import pytest
from cluster import TINY, Cluster, at_once, golden, launch, start, wait_for
from command import baton

CASES = golden("recall-100")[:2] + golden()[:6]
needs_gpu = pytest.mark.skipif(
    "cuda" not in os.environ.get("BATON_TEST_FLAGS", ""), reason="this needs a GPU: BATON_TEST_FLAGS='--device cuda'"
)


@pytest.fixture(scope="module")
def nccl() -> Iterator[Cluster]:
    with start("--transport nccl --split always --prefix-cache off") as cluster:
        yield cluster


def assert_kv_travels(cluster: Cluster) -> None:
    """A decode worker hides a failed transfer by prefilling, so the bytes are counted too."""

    def received() -> int:
        return sum(worker["transferred_bytes"] for worker in cluster.workers("decode"))

    before = received()
    for answer, case in zip(at_once(lambda case: cluster.ask(case["request"]), CASES), CASES, strict=True):
        assert answer.prefill and answer.ids == case["reply_ids"]
    wait_for(lambda: received() > before, "the decode worker to count KV")
    cluster.wait_until_clean()


def assert_status_shows(cluster: Cluster, transport: str) -> None:
    wait_for(lambda: all(worker["transfer_us"] for worker in cluster.workers()), "both ends to time a transfer")
    title, *rows = baton("status", "--url", cluster.url).stdout.splitlines()
    for row, worker in zip(rows, cluster.workers(), strict=True):
        assert row[title.index("TRANSPORT") :] == worker["transport"] and worker["transport"].startswith(transport)
        rate = float(row[title.index("GB/S") :].split()[0])
        assert rate == pytest.approx(worker["transferred_bytes"] / worker["transfer_us"] / 1e3, abs=0.006)


def test_status_shows_the_transport_and_its_rate() -> None:
    with start("--transport ucx --split always") as cluster:
        assert_kv_travels(cluster)
        assert_status_shows(cluster, "ucx 1.")
        assert [worker["layout"]["transport"] for worker in cluster.workers()] == ["ucx", "ucx"]


@pytest.mark.parametrize("program", ["baton-prefill", "baton-decode"])
def test_nccl_on_a_cpu_ends_start_up_with_one_line(program: str) -> None:
    with launch(program, "--model", TINY, "--device", "cpu", "--kv-tokens", 4096, "--transport", "nccl") as worker:
        assert worker.process.wait(60) == 1
        assert worker.log.count("\n") == 1 and "--transport nccl needs a GPU" in worker.log


def test_a_library_that_does_not_load_ends_start_up_with_one_line(tmp_path) -> None:
    (tmp_path / "libnccl.so.2").touch()
    folders = ":".join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    with launch("baton-decode", "--model", TINY, "--transport", "nccl", env={"LD_LIBRARY_PATH": folders}) as worker:
        assert worker.process.wait(60) == 1
        assert worker.log.count("\n") == 1 and "--transport nccl needs" in worker.log and "libnccl.so.2" in worker.log


@needs_gpu
def test_kv_goes_from_gpu_memory_and_a_peers_death_harms_nobody() -> None:
    with start("--split always", env={"UCX_PROTO_INFO": "y"}) as cluster:
        assert_kv_travels(cluster)
        assert all("GPU memory" in worker["transport"] for worker in cluster.workers())
        assert re.search(r"zero-copy.*\| cuda_ipc/cuda", cluster.log), (
            "UCX chose no direct path between the GPU buffers"
        )
        for role, other in (("prefill", "decode"), ("decode", "prefill")):
            (victim,), (survivor,) = cluster.workers(role), cluster.workers(other)
            os.kill(victim["pid"], signal.SIGKILL)
            wait_for(lambda: [w for w in cluster.workers(victim["role"]) if w["id"] != victim["id"]], "its successor")  # noqa: B023
            assert_kv_travels(cluster)
            assert [worker["id"] for worker in cluster.workers(other)] == [survivor["id"]]


@needs_gpu
def test_kv_travels_over_nccl(nccl: Cluster) -> None:
    assert_kv_travels(nccl)
    assert_status_shows(nccl, "nccl 2.")
    assert "NCCL communicator failed" not in nccl.log


@needs_gpu
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_restarted_worker_pairs_afresh(nccl: Cluster, role: str) -> None:
    def others() -> list[str]:
        return [worker["id"] for worker in nccl.workers() if worker["role"] != role]

    assert_kv_travels(nccl)
    (victim,), survivors = nccl.workers(role), others()
    os.kill(victim["pid"], signal.SIGKILL)
    wait_for(lambda: [w for w in nccl.workers(role) if w["id"] != victim["id"]], "its successor")
    assert_kv_travels(nccl)
    assert others() == survivors


@needs_gpu
def test_workers_with_different_transports_are_never_paired() -> None:
    with start("--prefill 0 --transport ucx --split always --memory-share 0.4 --insecure-cluster on") as cluster:
        flags = ["--router", cluster.json("/cluster")["control_address"], "--device", "cuda", "--kv-tokens", 32768]
        with launch("baton-prefill", "--model", TINY, "--transport", "nccl", *flags):
            wait_for(lambda: 'never paired: transport is "nccl 2.' in cluster.log, "the router to name the field")
            answer = cluster.ask(CASES[0]["request"])
            assert not answer.prefill and answer.ids == CASES[0]["reply_ids"]
