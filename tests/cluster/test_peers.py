"""A prefix that one worker has computed reaches the others, with the same bits. The simulation has the faults."""

import os
import signal

import pytest
from cluster import DATA, PAGE, start, wait_for
from references import sampled
from scrape import Scrape
from strikes import pids_of

N_PAGES = 6
TWO_IN_TURN = "--prefill 0 --decode 2 --placement round-robin --threads 1"


@pytest.mark.parametrize(("model", "flags"), [("deepseek-v4", ""), ("families/gpt-oss", "--tp 2")])
def test_a_peer_lends_its_prefix_and_hands_on_the_rest_when_it_drains(model: str, flags: str) -> None:
    """One model has snapshots, and the other windows. No rate is measured yet, so the router assumes a fast link."""
    request, private = sampled(1, N_PAGES * PAGE + 9, 6), {"cache_salt": "other"}
    with start(f"{TWO_IN_TURN} {flags}", model=DATA / model) as cluster:
        cold, borrowed, salted = cluster.ask(request), cluster.ask(request), cluster.ask(request | private)
        assert borrowed == cold and borrowed.decode != cold.decode == salted.decode
        assert (cold.cached, borrowed.cached, salted.cached) == (0, N_PAGES * PAGE, 0)
        wait_for(lambda: Scrape(cluster)("baton_peer_pages_total", outcome="lent") > N_PAGES, "the report")

        os.kill(pids_of(cluster)[cold.decode], signal.SIGTERM)
        wait_for(lambda: cluster.json("/cluster")["departed_workers"], "the worker to leave")
        inherited = cluster.ask(request | private)
        assert inherited == cold and inherited.cached == N_PAGES * PAGE
        cluster.wait_until_clean()


@pytest.mark.parametrize("model", ["families/qwen3-next", "families/gpt-oss"])
def test_an_heir_with_room_for_only_some_prompts_gets_their_snapshots_and_windows(model: str) -> None:
    requests = [sampled(seed, N_PAGES * PAGE + 9, 1) for seed in range(24)]
    with start(f"{TWO_IN_TURN} --kv-tokens 4096", model=DATA / model) as cluster:
        *_, latest, of_heir = [cluster.ask(request) for request in requests]
        os.kill(pids_of(cluster)[latest.decode], signal.SIGTERM)
        wait_for(lambda: cluster.json("/cluster")["departed_workers"], "the worker to leave")
        wait_for(lambda: cluster.is_ready(2), "its successor")
        wait_for(lambda: cluster.ask(sampled(0, 5, 1)).decode != of_heir.decode, "the heir's turn")
        inherited = cluster.ask(requests[-2])
        assert inherited == latest and inherited.decode == of_heir.decode and inherited.cached == N_PAGES * PAGE


def test_a_cache_goes_to_another_heir_if_the_first_dies() -> None:
    request = sampled(1, N_PAGES * PAGE + 9, 1)
    with start("--prefill 0 --decode 3 --placement round-robin --threads 1") as cluster:
        cold, _, busy = cluster.ask(request), cluster.ask(sampled(2, 5, 1)), cluster.ask(sampled(3, 4 * PAGE, 1))
        wait_for(lambda: sum(worker["pages"]["cached"] > 0 for worker in cluster.workers()) == 2, "the reports")
        pids = pids_of(cluster)
        (roomiest,) = (pid for worker, pid in pids.items() if worker not in (cold.decode, busy.decode))
        os.kill(roomiest, signal.SIGSTOP)
        os.kill(pids[cold.decode], signal.SIGTERM)
        wait_for(lambda: cluster.is_ready(2), "the drain")
        os.kill(roomiest, signal.SIGKILL)
        wait_for(lambda: any(worker["peer_pages"]["borrowed"] == N_PAGES for worker in cluster.workers()), "an heir")
