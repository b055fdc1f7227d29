"""Times prefill and decode through HTTP, on Baton or on any server that completes lists of token ids."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cluster import COMPLETIONS, Answer, Cluster
from shapes import Shape

PROMPT_TOKENS, REPLY_TOKENS = 1024, 256


@dataclass
class Step:
    seconds: float
    context: float  # the mean, while it was timed


def median_seconds(job: Callable[[], Callable[[], object]], repeats: int) -> float:
    """`job` returns the work to time, so that making its input is left out. The first run warms up."""
    times = []
    for _ in range(1 + repeats):
        work, begin = job(), time.perf_counter()
        work()
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:])


def prefill_seconds(server: Cluster, shape: Shape, batch: int, length: int = PROMPT_TOKENS) -> float:
    def job() -> Callable[[], None]:
        body = json.dumps({"prompt": shape.prompts(batch, length), "max_tokens": 1, "temperature": 0}).encode()

        def work() -> None:
            status, reply = server.call(COMPLETIONS, body)
            assert status == 200, reply

        return work

    return median_seconds(job, 3 if batch > 1 else 5)


def receive_together(server: Cluster, requests: list[dict]) -> list[list[tuple[float, bytes]]]:
    """Each stream's chunks, with the times at which they came. Prompts are cached first, so all start together."""

    def receive(request: dict) -> list[tuple[float, bytes]]:
        common = {"max_tokens": REPLY_TOKENS, "stream": True, "return_token_ids": True}
        with server.open(COMPLETIONS, common | request) as response:
            assert response.status == 200, response.read()
            return [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]

    server.json(COMPLETIONS, requests[0] | {"prompt": [request["prompt"] for request in requests], "max_tokens": 1})
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(receive, requests))


def step_times(chunks: list[tuple[float, bytes]]) -> list[float]:
    """Of each token. A server that returns no ids is taken to send one token a chunk."""
    answer, times = Answer(), []
    for at, line in chunks:
        answer.add(json.loads(line[5:]))
        times += [at] * (len(answer.ids) - len(times) if answer.ids else 1)
    return times


def step_of(server: Cluster, requests: list[dict]) -> Step:
    """The time between a stream's tokens, while all streams are decoding."""
    streams = [step_times(chunks) for chunks in receive_together(server, requests)]
    begin, end = max(times[2] for times in streams), min(times[-2] for times in streams)
    steps, contexts = [], []
    for times, request in zip(streams, requests, strict=True):
        inside = [i for i, at in enumerate(times) if begin <= at <= end]
        assert len(inside) >= 32, "the streams did not overlap for long enough"
        steps.append((times[inside[-1]] - times[inside[0]]) / (len(inside) - 1))
        contexts.append(len(request["prompt"]) + statistics.mean(inside))
    return Step(statistics.median(steps), statistics.mean(contexts))


def decode_step(server: Cluster, shape: Shape, batch: int, length: int = PROMPT_TOKENS, **fields: object) -> Step:
    greedy = {"temperature": 0, "ignore_eos": True, **fields}
    return step_of(server, [greedy | {"prompt": prompt} for prompt in shape.prompts(batch, length)])
