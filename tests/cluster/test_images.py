"""Images through a whole cluster: the three APIs, caching, placement and preemption."""

import base64
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import CHAT, PAGE, PLAIN, Cluster, at_once, start, user, wait_for
from command import baton
from pictures import LARGE, MODEL, TALL, WIDE, data_url, image
from scrape import Scrape

SAMPLES = MODEL.parents[1] / "images"


@pytest.fixture(scope="module")
def cluster() -> Iterator[Cluster]:
    with start("--decode 2 --threads 1 --placement prefix", MODEL) as started:
        yield started


def test_every_api_and_baton_chat_give_one_answer(cluster: Cluster) -> None:
    file, question = SAMPLES / "turned-6.jpg", "What is it?"
    url = data_url(file.read_bytes())
    answer = cluster.ask(user([image(url), {"type": "text", "text": question}]), max_tokens=6)
    assert answer.ids != cluster.ask(user([image(TALL), {"type": "text", "text": question}]), max_tokens=6).ids

    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(file.read_bytes()).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    message = cluster.json("/v1/messages", user(blocks, temperature=0, max_tokens=6))
    assert message["content"][0]["text"] == answer.text

    items = user([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}])["messages"]
    response = cluster.json("/v1/responses", {"input": items, "temperature": 0, "max_output_tokens": 6})
    assert response["output"][0]["content"][0]["text"] == answer.text
    assert response["usage"]["input_tokens"] == answer.usage["prompt_tokens"]

    chat = baton("chat", "--url", cluster.url, "--temperature", 0, "--max-tokens", 6, "--image", file, question)
    assert chat.stdout.strip() == answer.text.strip()


def test_a_follow_up_finds_its_image_and_no_other(cluster: Cluster) -> None:
    """These two have one grid, so the prompts have the same tokens."""
    chats = [
        user([image((SAMPLES / name).read_bytes()), image(LARGE), image(WIDE)]) for name in ("rgb.png", "grey.png")
    ]
    firsts = [cluster.ask(chat, max_tokens=2) for chat in chats]
    assert firsts[0].prompt_ids == firsts[1].prompt_ids and [first.cached for first in firsts] == [0, 0]
    for chat, first in reversed([*zip(chats, firsts, strict=True)]):
        chat["messages"] += [{"role": "assistant", "content": "A fox."}, {"role": "user", "content": "Sure?"}]
        again = cluster.ask(chat, max_tokens=2, logprobs=True)
        assert again.decode == first.decode and again.cached >= PAGE
        assert again == cluster.ask(chat, max_tokens=2, logprobs=True, cache_salt="cold")


def test_cramped_workers_give_the_same_bits(tmp_path: Path) -> None:
    """The prompts are nothing but images. Their replies outgrow the pool, so a decode worker that was sent only KV
    has to encode them after all."""
    template = tmp_path / "bare.jinja"
    template.write_text("{% for part in messages[0].content %}<|image_pad|>{% endfor %}")
    common = {"max_tokens": 200, "ignore_eos": True, "logprobs": True, "temperature": 1, "seed": 1, "n": 3}
    chats = [user([*map(image, files)], **common) for files in ((LARGE, WIDE), (TALL, LARGE, LARGE), (WIDE,))]

    flags = f"--chat-template {template} --threads 1"

    def choices(of: Cluster) -> list[object]:
        return at_once(lambda chat: of.json(CHAT, chat)["choices"], chats)

    with start(f"{flags} {PLAIN}", MODEL) as plain:
        wanted = choices(plain)
    with start(f"{flags} --split always --prefix-cache off --chunk-tokens 7 --kv-tokens 512", MODEL) as cramped:

        def was_preempted() -> bool:
            assert choices(cramped) == wanted
            return Scrape(cramped)("vllm:num_preemptions_total") > 0

        wait_for(was_preempted, "a preemption")
        assert Scrape(cramped)("baton_failovers_total") == 0
