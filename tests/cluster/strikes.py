"""Interrupts replies, by a signal to their worker or by a full pool."""

import os
import signal
from collections.abc import Callable

from cluster import Answer, Cluster, Json, at_once, wait_for
from scrape import Scrape


def pids_of(cluster: Cluster) -> dict[str, int]:
    return {worker["id"]: worker["pid"] for worker in cluster.workers()}


def ask_and_signal(
    cluster: Cluster, request: Json, number: signal.Signals, victim: Callable[[int], int] = int
) -> tuple[Answer, int]:
    """Signals the reply's decode worker after a few tokens, or the `victim` of its process id."""
    pids, struck = pids_of(cluster), []

    def strike(answer: Answer) -> None:
        if len(answer.ids) > 8 and not struck:
            struck.append(pids[answer.decode])
            os.kill(victim(struck[0]), number)

    return cluster.ask(request, strike, stream=True), struck[0]


def count(cluster: Cluster, metric: str) -> float:
    return Scrape(cluster)(f"baton_{metric}_total")


def assert_survives_preemption(cluster: Cluster, requests: list[Json], wanted: list[Answer]) -> None:
    """The requests must outgrow the pool together, which takes until they happen to run together."""

    def were_preempted() -> float:
        assert at_once(cluster.ask, requests) == wanted
        return Scrape(cluster)("vllm:num_preemptions_total")

    wait_for(were_preempted, "a preemption")


def assert_survives(
    cluster: Cluster,
    request: Json,
    wanted: Answer,
    number: signal.Signals = signal.SIGKILL,
    victim: Callable[[int], int] = int,
    metric: str = "failovers",
) -> None:
    """A small model may finish before the signal comes, so this goes on until a reply has had to be resumed."""
    n_workers, n_before = len(cluster.workers()), count(cluster, metric)

    def was_resumed() -> bool:
        answer, pid = ask_and_signal(cluster, request, number, victim)
        assert answer == wanted
        wait_for(lambda: pid not in pids_of(cluster).values() and cluster.is_ready(n_workers), "a new worker")
        return count(cluster, metric) > n_before

    wait_for(was_resumed, metric)
