"""Times prefill and decode through HTTP, on Baton or on any server that completes lists of token ids."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from cluster import COMPLETIONS, Answer, Cluster, events
from shapes import Shape

PROMPT_TOKENS, REPLY_TOKENS = 1024, 256
SETTLING_STEPS, TIMED_STEPS = 3, 32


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


def first_tokens_seconds(server: Cluster, prompts: list[list[int]]) -> float:
    body = json.dumps({"prompt": prompts, "max_tokens": 1, "temperature": 0}).encode()
    begin = time.perf_counter()
    status, reply = server.call(COMPLETIONS, body)
    assert status == 200, reply
    return time.perf_counter() - begin


def prefill_seconds(server: Cluster, shape: Shape, batch: int, length: int = PROMPT_TOKENS) -> float:
    """The first run warms up."""
    return statistics.median([first_tokens_seconds(server, shape.prompts(batch, length)) for _ in range(4)][1:])


def arrivals(server: Cluster, prompts: list[list[int]], **fields: object) -> Iterator[list[list[float]]]:
    """Streams one request. After each chunk, yields the times of each prompt's tokens so far. Closing it hangs up."""
    body = {"prompt": prompts, "temperature": 1, "ignore_eos": True, "stream": True, "return_token_ids": True}
    times = [[] for _ in prompts]
    with server.open(COMPLETIONS, body | fields) as response:
        assert response.status == 200, response.read()
        for chunk in events(response):
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:  # A server that returns no ids is taken to send one token a chunk.
                times[choice["index"]] += [time.perf_counter()] * len(choice.get("token_ids") or [0])
            yield times


def batch_step(server: Cluster, prompts: list[list[int]], n_steps: int = TIMED_STEPS, **fields: object) -> Step:
    """The time between a stream's tokens, once all are decoding. The prompts should be cached."""
    last, begin = 0, None  # `last` is the first stream that has yet to settle
    with closing(arrivals(server, prompts, max_tokens=n_steps + 4 * REPLY_TOKENS, **fields)) as stream:
        for times in stream:
            while last < len(prompts) and len(times[last]) >= SETTLING_STEPS:
                last += 1
            if last == len(prompts) and begin is None:
                begin = len(times[0])
            if begin and len(times[0]) > begin + n_steps:
                context = len(prompts[0]) + statistics.mean(map(len, times)) - n_steps / 2
                return Step((times[0][begin + n_steps] - times[0][begin]) / n_steps, context)
    raise AssertionError("the streams did not overlap for long enough")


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
    """As batch_step, for requests whose fields differ."""
    streams = [step_times(chunks) for chunks in receive_together(server, requests)]
    begin, end = max(times[2] for times in streams), min(times[-2] for times in streams)
    steps, contexts = [], []
    for times, request in zip(streams, requests, strict=True):
        inside = [i for i, at in enumerate(times) if begin <= at <= end]
        assert len(inside) >= 32, "the streams did not overlap for long enough"
        steps.append((times[inside[-1]] - times[inside[0]]) / (len(inside) - 1))
        contexts.append(len(request["prompt"]) + statistics.mean(inside))
    return Step(statistics.median(steps), statistics.mean(contexts))


def decode_step(server: Cluster, shape: Shape, batch: int, length: int = PROMPT_TOKENS, n_steps: int = 128) -> Step:
    prompts = shape.prompts(batch, length)
    first_tokens_seconds(server, prompts)
    return batch_step(server, prompts, n_steps, temperature=0)
