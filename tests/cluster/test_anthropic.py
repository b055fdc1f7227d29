"""/v1/messages through the `anthropic` package, which checks each reply and event against its own types."""

import json
from itertools import groupby
from typing import Any, Literal

import anthropic
import pydantic
import pytest
from cluster import PAGE, TINY, Cluster, Json, start, user

MODEL = str(TINY)
GREEDY = {"temperature": 0}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather now", "input_schema": CITY}
TWO_CITIES = user("What is the weather in Paris and Oslo?", tools=[WEATHER])
THINKING = {"type": "enabled", "budget_tokens": 1024}


def client_of(cluster: Cluster, key: str = "unused") -> anthropic.Anthropic:
    local = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=cluster.url,
        api_key=key,
        max_retries=0,
        timeout=120,
        http_client=local,
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def client(tiny: Cluster) -> anthropic.Anthropic:
    return client_of(tiny)


def complete(request: Json, **fields: Any) -> Json:
    return {"model": MODEL, "max_tokens": 200, "extra_body": GREEDY} | request | fields


def gist(message: anthropic.types.Message) -> list[Any]:
    """All that must be the same streamed or not."""
    blocks = [
        block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
        for block in message.content
    ]
    return [blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens]


def ask(client: anthropic.Anthropic, request: Json, **fields: Any) -> anthropic.types.Message:
    """Asks whole and streamed, and returns what the package's accumulator made of the stream."""
    whole = client.messages.create(**complete(request, **fields))
    with client.messages.stream(**complete(request, **fields)) as stream:
        streamed = stream.get_final_message()
    assert gist(streamed) == gist(whole)
    return streamed


def test_text_comes_back_with_each_stop_reason(client: anthropic.Anthropic) -> None:
    repeat = user('Repeat: fox "owl" 你好🦊\nbear')
    message = ask(client, repeat)
    assert ([b.text for b in message.content], message.stop_reason) == (['fox "owl" 你好🦊\nbear'], "end_turn")
    message = ask(client, repeat, stop_sequences=["never", "你好"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        'fox "owl" ',
        "stop_sequence",
        "你好",
    )
    message = ask(client, repeat, max_tokens=2)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert ask(client, repeat, stop_sequences=["f"]).content == []


def test_events_come_in_anthropics_order(tiny: Cluster) -> None:
    request = TWO_CITIES | GREEDY | {"max_tokens": 200, "stream": True, "thinking": THINKING}
    status, data = tiny.call("/v1/messages?beta=true", request)
    steps = []
    for event in data.decode().removesuffix("\n\n").split("\n\n"):
        name, body = event.split("\n")
        body = json.loads(body.removeprefix("data: "))
        assert name == f"event: {body['type']}"
        steps.append((body.get("content_block", body.get("delta", {})).get("type", body["type"]), body.get("index")))
    assert status == 200 and [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *[(kind, 0) for kind in ("thinking", "thinking_delta", "signature_delta", "content_block_stop")],
        *[(kind, index) for index in (1, 2) for kind in ("tool_use", "input_json_delta", "content_block_stop")],
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_streamed_tool_round_trip_with_thinking(client: anthropic.Anthropic) -> None:
    first = ask(client, TWO_CITIES, thinking=THINKING)
    thought, *calls = first.content
    assert (thought.thinking, first.stop_reason) == ("I will call a tool.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("get_weather", {"city": c}) for c in ("Paris", "Oslo")]
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens
    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "3 degrees"}]},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "21 degrees"},
    ]
    history = [
        *TWO_CITIES["messages"],
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    assert ask(client, TWO_CITIES, messages=history).content[0].text == "It is 21 degrees and 3 degrees."


def test_tool_choice_is_honoured(client: anthropic.Anthropic) -> None:
    def kinds(request: Json, **choice: Any) -> list[str]:
        return [block.type for block in ask(client, request, tool_choice=choice, max_tokens=100).content]

    assert kinds(TWO_CITIES, type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert "tool_use" not in kinds(TWO_CITIES, type="none")
    unprompted = user("Repeat: fox", tools=[WEATHER])
    assert kinds(unprompted, type="auto") == ["text"]
    assert kinds(unprompted, type="any")[0] == kinds(unprompted, type="tool", name="get_weather")[0] == "tool_use"


def test_only_an_eager_tool_streams_its_input_in_pieces(client: anthropic.Anthropic) -> None:
    def pieces(**option: bool) -> list[str]:
        with client.messages.stream(
            **complete(user("What is the weather in Rome?"), tools=[WEATHER | option])
        ) as stream:
            return [event.partial_json for event in stream if event.type == "input_json"]

    assert pieces() == ['{"city": "Rome"}']
    assert len(pieces(eager_input_streaming=True)) > 2 and "".join(pieces(eager_input_streaming=True)) == pieces()[0]


def test_a_reply_cut_anywhere_is_accepted_back(client: anthropic.Anthropic) -> None:
    request = TWO_CITIES | {"thinking": THINKING}
    for limit in range(1, ask(client, request).usage.output_tokens - 2, 3):
        message = ask(client, request, max_tokens=limit)
        assert message.stop_reason == "max_tokens" and all(block.type != "text" for block in message.content)
        history = [*request["messages"], {"role": "assistant", "content": message.content}, *request["messages"]]
        assert client.messages.count_tokens(model=MODEL, messages=history).input_tokens > message.usage.input_tokens


def test_a_budget_ends_the_thinking(client: anthropic.Anthropic) -> None:
    thought = ask(client, user("Repeat: fox"), thinking={"type": "adaptive"}).content[0].thinking
    short, *rest = ask(client, user("Repeat: fox"), thinking={"type": "enabled", "budget_tokens": 2}).content
    assert thought == "I will repeat the text." and thought.startswith(short.thinking) and short.thinking != thought
    assert [block.type for block in rest] == ["text"]


def test_a_last_assistant_message_is_continued(client: anthropic.Anthropic) -> None:
    messages = [*user("Repeat: fox owl bear wolf")["messages"], {"role": "assistant", "content": "fox owl"}]
    assert ask(client, {"messages": messages}).content[0].text == " bear wolf"


def test_a_reply_parses_into_a_pydantic_model(client: anthropic.Anthropic) -> None:
    class Sighting(pydantic.BaseModel):
        animal: Literal["fox", "owl"]
        certain: bool

    message = client.messages.parse(**complete(user("Repeat: fox")), output_format=Sighting)
    assert isinstance(message.parsed_output, Sighting) and message.stop_reason == "end_turn"


def test_what_claude_code_sends_is_served_from_the_cache(client: anthropic.Anthropic, tiny: Cluster) -> None:
    prose = "The old fox found the lamp near the river. " * PAGE + "The code of fox is 4821."
    question = "What is the code of fox?"
    mark = {"cache_control": {"type": "ephemeral"}}

    def send(stamp: str) -> anthropic.types.beta.BetaMessage:
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_entrypoint=cli; cch={stamp};"}
        return client.beta.messages.create(
            model=MODEL,
            max_tokens=64_000,
            betas=["a-beta-of-the-future"],
            system=[billing, {"type": "text", "text": prose} | mark],
            messages=[{"role": "user", "content": [{"type": "text", "text": question} | mark]}],
            tools=[WEATHER | mark],
            metadata={"user_id": "someone"},
            extra_body=GREEDY | {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
        )

    cold, warm = send("a1"), send("b2")
    as_chat = {"messages": [{"role": "system", "content": prose}, *user(question)["messages"]]}
    n_tokens = tiny.json("/tokenize", as_chat | {"tools": [{"function": WEATHER}]})["count"]
    assert cold.content[0].text == warm.content[0].text == "The code of fox is 4821."
    assert (cold.usage.input_tokens, cold.usage.cache_read_input_tokens) == (n_tokens, 0)
    assert (
        warm.usage.input_tokens + warm.usage.cache_read_input_tokens == n_tokens and warm.usage.input_tokens <= 2 * PAGE
    )
    counted = client.messages.count_tokens(model=MODEL, system=prose, tools=[WEATHER], **user(question))
    assert counted.input_tokens == n_tokens


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
ODD_SCHEMA = {"type": "object", "properties": {"a": {"contains": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user([IMAGE]), "messages[0].content[0], an image, is refused: this model takes only text"),
        (user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]), "content[0].content[0], an image"),
        (user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]), "capability_rejected: image_block"),
        (user([{"type": "tool_result", "tool_use_id": "a", "content": [PDF]}]), "capability_rejected: document_block"),
        (user([{"type": "tool_use", "id": "a", "name": "b", "input": {}}]), "belongs in a message of the assistant"),
        ({"messages": []}, "messages must be"),
        ({"system": 5}, "system must be"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 'tools[0].type "web_search_20250305"'),
        ({"tools": [WEATHER | {"strict": True, "input_schema": ODD_SCHEMA}]}, "tools[0].input_schema"),
        ({"output_config": {"format": {"type": "json_schema", "schema": ODD_SCHEMA}}}, "output_config.format.schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"extra_body": {"mcp_servers": [{"type": "url"}]}}, "mcp_servers"),
        ({"stop_sequences": [5]}, "stop_sequences must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        (user("fox " * 40_000), "prompt is too long"),
    ],
)
def test_a_refusal_names_the_field_as_anthropic_does(client: anthropic.Anthropic, fields: Json, words: str) -> None:
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**complete(user("Repeat: fox"), **fields))
    assert refused.value.body["type"] == "error" and refused.value.body["error"]["type"] == "invalid_request_error"
    assert words in refused.value.body["error"]["message"] and refused.value.request_id


def test_a_plain_document_reads_as_its_title_and_text(client: anthropic.Anthropic) -> None:
    note = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "b c"}}
    counts = [client.messages.count_tokens(model=MODEL, **user(content)) for content in ([note], "A\nb c")]
    assert counts[0] == counts[1]


def test_keys_routes_and_a_full_context_are_reported_in_anthropics_terms() -> None:
    with start("--prefill 0 --api-key secret --max-context 64") as cluster:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client_of(cluster).messages.create(**complete(user("Repeat: fox")))
        client = client_of(cluster, "secret")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.batches.list()
        message = ask(client, user("Tell a story about the fox."))
        assert message.stop_reason == "model_context_window_exceeded"
        assert message.usage.input_tokens + message.usage.output_tokens == 64
