"""Images through a whole cluster: the three APIs, caching and placement."""

import base64
from collections.abc import Iterator

import pytest
from cluster import PAGE, Cluster, start, user
from command import baton
from pictures import LARGE, MODEL, TALL, WIDE, data_url, image

SAMPLES = MODEL.parents[1] / "images"


@pytest.fixture(scope="module")
def cluster() -> Iterator[Cluster]:
    with start("--decode 2 --threads 1", MODEL) as started:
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
