"""/v1/responses through the `openai` package, which checks each reply and event against its own types."""

from itertools import groupby
from typing import Any, Literal

import openai
import pydantic
import pytest
from cluster import PAGE, TINY, Cluster, Json, user, wait_for
from openai.types.responses import Response

MODEL = str(TINY)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}
QUESTION = {"role": "user", "content": "What is the weather in Paris and Oslo?"}
REASONING = {"effort": "medium", "summary": "auto"}


@pytest.fixture(scope="module")
def client(tiny: Cluster) -> openai.OpenAI:
    local = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{tiny.url}/v1", api_key="unused", max_retries=0, http_client=local, _strict_response_validation=True
    )


def complete(fields: Json) -> Json:
    return {"model": MODEL, "temperature": 0, "max_output_tokens": 200} | fields


def gist(response: Response) -> list[Any]:
    """All that must be the same streamed or not."""
    items = [item.model_dump(exclude={"id", "call_id"}) for item in response.output]
    return [items, response.status, response.incomplete_details, response.usage.output_tokens]


def text_of(item: Any) -> str:
    return (
        item.content[0].text
        if hasattr(item, "content")
        else getattr(item, "arguments", None) or getattr(item, "input", "")
    )


def ask(client: openai.OpenAI, **fields: Any) -> Response:
    """Asks whole and streamed, checks that the events add up to the reply, and returns the streamed one."""
    events = list(client.responses.create(**complete(fields), stream=True))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id) == text_of(item)
    assert gist(response) == gist(client.responses.create(**complete(fields)))
    return response


def test_text_comes_back_whole_or_marked_incomplete(client: openai.OpenAI) -> None:
    text = 'fox "owl" 你好🦊\nbear'
    response = ask(client, input=f"Repeat: {text}", metadata={"note": "a\u2028b"})
    assert (response.output_text, response.status, response.metadata) == (text, "completed", {"note": "a\u2028b"})
    response = ask(client, input=f"Repeat: {text}", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.output_tokens) == ("incomplete", 2)


def test_events_come_in_openais_order(client: openai.OpenAI) -> None:
    def steps(**fields: Any) -> list[str]:
        events = client.responses.create(**complete(fields), stream=True)
        return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]

    def item(kind: str, has_part: bool) -> list[str]:
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    opening, call = ["created", "in_progress"], item("function_call_arguments", False)
    thought_and_text = [*item("reasoning_text", True), *item("output_text", True)]
    assert steps(input="Repeat: fox owl", reasoning=REASONING) == [*opening, *thought_and_text, "completed"]
    assert steps(input=[QUESTION], tools=[WEATHER]) == [*opening, *call, *call, "completed"]


def test_a_streamed_tool_round_trip_with_reasoning(client: openai.OpenAI) -> None:
    with client.responses.stream(
        **complete({"input": [QUESTION], "tools": [WEATHER], "reasoning": REASONING})
    ) as stream:
        first = stream.get_final_response()
    thought, *calls = first.output
    assert text_of(thought) == "I will call a tool."
    assert [(call.name, call.parsed_arguments) for call in calls] == [
        ("get_weather", {"city": c}) for c in ("Paris", "Oslo")
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [
        {
            "type": "function_call_output",
            "call_id": calls[1].call_id,
            "output": [{"type": "input_text", "text": "3 degrees"}],
        },
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "21 degrees"},
    ]
    with client.responses.stream(
        **complete({"input": [QUESTION, *first.output, *results], "tools": [WEATHER]})
    ) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == snapshots[-1] == "It is 21 degrees and 3 degrees."


def test_tool_choice_is_honoured(client: openai.OpenAI) -> None:
    def kinds(text: str, **fields: Any) -> list[str]:
        return [item.type for item in ask(client, input=text, tools=[WEATHER], max_output_tokens=100, **fields).output]

    named = {"type": "function", "name": "get_weather"}
    assert kinds(QUESTION["content"], parallel_tool_calls=False) == ["function_call"]
    assert "function_call" not in kinds(QUESTION["content"], tool_choice="none")
    assert kinds("Repeat: fox") == ["message"]
    for forcing in ("required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert kinds("Repeat: fox", tool_choice=forcing)[0] == "function_call"


def test_namespaced_and_custom_tools_come_back_under_their_own_names(client: openai.OpenAI) -> None:
    question = {"role": "user", "content": "What is the weather in Rome?"}
    space = {"type": "namespace", "name": "sky", "description": "Forecasts", "tools": [WEATHER]}
    [call] = ask(client, input=[question], tools=[space], tool_choice="required", parallel_tool_calls=False).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "get_weather")
    [custom] = ask(client, input=[question], tools=[{"type": "custom", "name": "get_weather"}]).output
    assert (custom.type, custom.name) == ("custom_tool_call", "get_weather") and "Rome" in custom.input
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "9 degrees"}
    assert ask(client, input=[question, custom, result], tools=[WEATHER]).output_text == "It is 9 degrees."


def test_a_reply_cut_anywhere_is_accepted_back(client: openai.OpenAI) -> None:
    request = {"input": [QUESTION], "tools": [WEATHER], "reasoning": REASONING}
    for limit in range(1, ask(client, **request).usage.output_tokens - 2, 3):
        response = ask(client, **request, max_output_tokens=limit)
        assert (response.status, response.output_text) == ("incomplete", "")
        counted = client.responses.input_tokens.count(model=MODEL, input=[QUESTION, *response.output, QUESTION])
        assert counted.input_tokens > response.usage.input_tokens


def test_a_reply_parses_into_a_pydantic_model(client: openai.OpenAI) -> None:
    class Sighting(pydantic.BaseModel):
        animal: Literal["fox", "owl"]
        certain: bool

    response = client.responses.parse(**complete({"input": "Repeat: fox"}), text_format=Sighting, reasoning=REASONING)
    assert isinstance(response.output_parsed, Sighting) and response.output[0].type == "reasoning"


def test_what_codex_sends_is_served_from_the_cache(client: openai.OpenAI, tiny: Cluster) -> None:
    prose = "The old owl found the lamp near the river. " * PAGE + "The code of owl is 7305."
    question = "What is the code of owl?"
    request = {
        "instructions": prose,
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": question}]}],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content", "an.include.of.the.future"],
        "prompt_cache_key": "thread-1",
        "max_output_tokens": 128_000,
        "extra_body": {"client_metadata": {"origin": "cli"}},
    }
    cold, warm = ask(client, **request), ask(client, **request)
    n_tokens = tiny.json(
        "/tokenize", {"messages": [{"role": "system", "content": prose}, *user(question)["messages"]]}
    )["count"]
    assert cold.output_text == warm.output_text == "The code of owl is 7305."
    assert cold.usage.input_tokens == warm.usage.input_tokens == n_tokens
    assert cold.usage.input_tokens_details.cached_tokens == 0
    assert n_tokens - 2 * PAGE <= warm.usage.input_tokens_details.cached_tokens < n_tokens


ODD_SCHEMA = {"type": "object", "properties": {"a": {"contains": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"store": True}, "store", "nothing is stored"),
        ({"conversation": "conv_1"}, "conversation", "nothing is stored"),
        ({"background": True}, "background", "nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "item_reference"),
        ({"input": user([{"type": "input_file"}])["messages"]}, "input[0].content[0].type", "input_file"),
        ({"input": [{"type": "file_search_call"}]}, "input[0].type", "file_search_call"),
        ({"input": []}, "input", "at least one"),
        ({"input": "fox " * 40_000}, "input", "maximum context length"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools[1].type", "file_search"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name", "earlier tool"),
        ({"tools": [WEATHER | {"parameters": ODD_SCHEMA}]}, "tools[0].parameters", "contains"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": ODD_SCHEMA}}},
            "text.format.schema",
            "contains",
        ),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/responses"),
        ({"extra_body": {"lora_path": "a"}}, "lora_path", "not supported"),
        ({"extra_body": {"n": 2}}, "n", "other than 1"),
        ({"max_output_tokens": 0}, "max_output_tokens", "whole number"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(client: openai.OpenAI, fields: Json, param: str, words: str) -> None:
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(**complete({"input": "Repeat: fox"} | fields))
    message = refused.value.body["message"]
    assert refused.value.param == param and param in message and words in message


def test_codexs_default_tools_and_its_search_for_more_are_served(client: openai.OpenAI, tiny: Cluster) -> None:
    query = {"type": "object", "properties": {"q": {"const": "sky"}}, "required": ["q"]}
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": query}
    tools = [{"type": "web_search"}, {"type": "image_generation"}, search]
    forcing = complete({"input": [QUESTION], "tools": tools, "tool_choice": "required", "parallel_tool_calls": False})
    (call,) = client.responses.create(**forcing).output
    items = [event.item for event in client.responses.create(**forcing, stream=True) if hasattr(event, "item")]
    assert [item.arguments for item in items] == [{}, call.arguments]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"q": "sky"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [WEATHER]}
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    picture = [{"type": "input_image", "image_url": "data:,"}, {"type": "input_file", "file_data": "JVBERi0x"}]
    seen = {"type": "function_call_output", "call_id": "a", "output": picture}
    for history in ([call, found, added], [added, seen]):
        forced = {"type": "function", "name": "get_weather"}
        (use,) = ask(client, input=[*history, QUESTION], tools=tools, tool_choice=forced).output
        assert use.name == "get_weather"
    wait_for(lambda: '"ignored_fields":["tools.web_search","tools.image_generation"]' in tiny.log, "the log")


def test_chats_own_fields_are_honoured(client: openai.OpenAI) -> None:
    extra = {"guided_choice": ["wolf"], "include_reasoning": False}
    response = ask(client, input="Repeat: fox", reasoning=REASONING, extra_body=extra)
    assert [text_of(item) for item in response.output] == ["wolf"]
    assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_a_stored_response_cannot_be_fetched_or_deleted(client: openai.OpenAI) -> None:
    for action in (client.responses.retrieve, client.responses.delete, client.responses.cancel):
        with pytest.raises(openai.NotFoundError, match="stored responses are not supported"):
            action("resp_1")
