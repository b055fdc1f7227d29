"""Tool calls, reasoning and constrained replies, through the `openai` client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from cluster import CHAT, TINY, Cluster, Json, golden, start, user
from test_api import client_of

WEATHER = golden("tool-1")[0]["request"]["tools"]
TWO_CITIES = user("What is the weather in Paris and Oslo?", tools=WEATHER)
STORY = user("Tell a story about the fox.")
THINKING = {"chat_template_kwargs": {"thinking": True}}
GREEDY = {"model": str(TINY), "temperature": 0}


class Toy(pydantic.BaseModel):
    colour: Literal["red", "北京"]
    broken: bool | None


class Pet(pydantic.BaseModel):
    animal: Literal["fox", "owl"]
    legs: int = pydantic.Field(ge=2, le=4)
    toys: list[Toy] = pydantic.Field(min_length=1, max_length=2)


ADOPT = openai.pydantic_function_tool(Pet, name="adopt")


@pytest.fixture(scope="module")
def client(tiny: Cluster) -> openai.OpenAI:
    return client_of(tiny)


def summary(completion: openai.types.chat.ChatCompletion) -> tuple[str, str, list[tuple[str, str]], str]:
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason


def both_ways(client: openai.OpenAI, request: Json) -> openai.types.chat.ChatCompletion:
    """The whole reply, having checked that the client assembles the same one from a stream."""
    fields = GREEDY | {"messages": request["messages"], "extra_body": {"max_tokens": 400} | request}
    whole = client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot) == summary(whole)
    return whole


def calls_of(completion: openai.types.chat.ChatCompletion) -> list[Json]:
    return [{"name": name, "arguments": json.loads(arguments)} for name, arguments in summary(completion)[2]]


def test_calls_and_reasoning_are_those_that_transformers_gave(client: openai.OpenAI) -> None:
    for case in golden("tool", "think"):
        reply = both_ways(client, case["request"])
        assert summary(reply)[:2] == (case["reasoning"] or "", case["content"] or "")
        assert (reply.choices[0].message.content, calls_of(reply)) == (case["content"], case["tool_calls"])
        assert reply.choices[0].finish_reason == ("tool_calls" if case["tool_calls"] else "stop")


def test_a_streamed_round_trip_answers_from_the_tools_results(client: openai.OpenAI) -> None:
    messages = list(TWO_CITIES["messages"])
    tools = [WEATHER[0] | {"function": WEATHER[0]["function"] | {"strict": True}}]
    with client.chat.completions.stream(**GREEDY, messages=messages, tools=tools) as stream:
        cities = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
        asked = stream.get_final_completion().choices[0].message
    assert cities == [{"city": "Paris"}, {"city": "Oslo"}]
    assert len({call.id for call in asked.tool_calls}) == 2
    messages.append(asked)
    for call, result in zip(asked.tool_calls, ("21 degrees", "3 degrees"), strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    with client.chat.completions.stream(**GREEDY, messages=messages, tools=tools) as stream:
        (answer,) = stream.get_final_completion().choices
    assert (answer.message.content, answer.finish_reason) == ("It is 21 degrees and 3 degrees.", "stop")


def test_a_reply_cut_anywhere_says_so_and_is_accepted_back(tiny: Cluster, client: openai.OpenAI) -> None:
    request = TWO_CITIES | THINKING
    whole = both_ways(client, request)
    reasoning = summary(whole)[0]
    assert len(calls_of(whole)) == 2
    assert (
        whole.usage.completion_tokens_details.reasoning_tokens == tiny.json("/tokenize", {"prompt": reasoning})["count"]
    )
    for limit in range(1, whole.usage.completion_tokens):
        cut = both_ways(client, request | {"max_tokens": limit})
        assert (summary(cut)[1], summary(cut)[3]) == ("", "length") and reasoning.startswith(summary(cut)[0])
        history = [*request["messages"], cut.choices[0].message.model_dump(), {"role": "user", "content": "Go on."}]
        assert tiny.call("/tokenize", request | {"messages": history})[0] == 200
    assert summary(both_ways(client, TWO_CITIES | {"stop": "Par"}))[1:] == (
        "",
        [("get_weather", '{"city": "')],
        "length",
    )


def test_tool_choice_and_parallel_tool_calls_decide_what_is_called(client: openai.OpenAI) -> None:
    single = both_ways(client, TWO_CITIES | {"parallel_tool_calls": False})
    assert summary(single)[2:] == ([("get_weather", '{"city": "Paris"}')], "tool_calls")
    _, content, calls, _ = summary(both_ways(client, TWO_CITIES | {"tool_choice": "none", "max_tokens": 20}))
    assert not calls and "calls▁begin" not in content
    assert len(calls_of(both_ways(client, TWO_CITIES | {"tool_choice": "required"}))) == 2
    adopt = {"type": "function", "function": {"name": "adopt"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [adopt]}}
    for choice in (adopt, allowed):
        reply = both_ways(client, TWO_CITIES | THINKING | {"tools": [*WEATHER, ADOPT], "tool_choice": choice})
        assert summary(reply)[0] and calls_of(reply)
        assert all(call["name"] == "adopt" and Pet(**call["arguments"]) for call in calls_of(reply))


def test_a_strict_tool_or_a_schema_leaves_the_model_free_to_call_or_not(client: openai.OpenAI) -> None:
    assert summary(both_ways(client, user("Repeat: a green torch", tools=[ADOPT])))[1:] == ("a green torch", [], "stop")
    assert len(calls_of(both_ways(client, TWO_CITIES | {"response_format": {"type": "json_object"}}))) == 2


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4", "qwen3", "qwen3.5", "glm", "none"])
def test_a_forced_call_fits_its_schema_in_each_format(name: str) -> None:
    with start(f"--prefill 0 --tool-format {name}") as cluster:
        for seed in range(2):
            forced = {"tools": [ADOPT], "tool_choice": "required", "parallel_tool_calls": False}
            reply = both_ways(client_of(cluster), STORY | forced | {"seed": seed, "temperature": 1, "max_tokens": 800})
            (call,) = calls_of(reply)
            assert Pet.model_validate(call["arguments"], strict=True) and summary(reply)[1::2] == ("", "tool_calls")


@pytest.mark.parametrize("thinking", [False, True])
def test_pydantic_parses_a_constrained_reply(client: openai.OpenAI, thinking: bool) -> None:
    reply = client.chat.completions.parse(**GREEDY, **STORY, response_format=Pet, extra_body={"thinking": thinking})
    assert isinstance(reply.choices[0].message.parsed, Pet) and bool(summary(reply)[0]) == thinking


def test_vllms_spellings_constrain_chats_and_completions(tiny: Cluster) -> None:
    choices, schema = [" yes", "北京"], Toy.model_json_schema()
    for request in (STORY, STORY | THINKING, {"prompt": "Once"}):
        assert tiny.ask(request, guided_choice=choices).text in choices
        assert tiny.ask(request, structured_outputs={"choice": choices}).text in choices
        for fields in ({"guided_json": schema}, {"structured_outputs": {"json": json.dumps(schema)}}):
            assert Toy.model_validate_json(tiny.ask(request, **fields).text)


def test_patterns_grammars_and_token_lists_constrain_replies(tiny: Cluster) -> None:
    pattern, grammar = r"(yes|no), \d{3}", 'root ::= ("yes" | "no") ", " [0-9]{3}'
    spellings = [{"regex": pattern}, {"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}]
    spellings += [{"ebnf": grammar}, {"guided_grammar": grammar}, {"structured_outputs": {"grammar": grammar}}]
    for request in (STORY | THINKING, {"prompt": "Once"}):
        for fields in spellings:
            assert re.fullmatch(pattern, tiny.ask(request, **fields).text)
        listed = tiny.ask(request, allowed_token_ids=[70, 80], logit_bias={1: 100}, max_tokens=9)
        assert len(listed.ids) == 9 and set(listed.ids) <= {70, 80}
        assert tiny.ask(request, allowed_token_ids=[70, 1], logit_bias={1: 100}).ids == [1]
    banned = tiny.ask(user("Repeat: red fox", temperature=0), bad_words=["fox"], max_tokens=20).text
    assert banned.startswith("red") and not re.search(r"\bfox\b", banned)


def test_stop_strings_apply_to_the_answer_alone(tiny: Cluster, client: openai.OpenAI) -> None:
    request = user("Repeat: red fox", thinking=True)
    reasoning = summary(both_ways(client, request))[0]
    stopped = both_ways(client, request | {"stop": [reasoning[2:6], "think", "\n", " fox"]})
    assert summary(stopped) == (reasoning, "red", [], "stop") and stopped.choices[0].message.reasoning == reasoning
    assert {"tool_format": "deepseek-v3.1", "reasoning_format": "think"}.items() <= tiny.json("/cluster").items()


def test_a_budget_ends_the_reasoning(client: openai.OpenAI) -> None:
    for budget in (0, 3):
        reply = both_ways(client, user("Repeat: green", **THINKING, thinking_token_budget=budget, max_tokens=20))
        assert reply.usage.completion_tokens_details.reasoning_tokens == budget
        assert "I will repeat the text.".startswith(summary(reply)[0]) and summary(reply)[1]


def test_a_keyword_that_cannot_be_honoured_is_named_unless_the_tool_is_not_strict(tiny: Cluster) -> None:
    def refusal(**fields: object) -> str:
        status, data = tiny.call(CHAT, STORY | fields)
        error = json.loads(data)["error"]
        assert status == 400 and "uniqueItems" in error["message"]
        return error["param"]

    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    lax, strict = (
        {"type": "function", "function": {"name": "f", "parameters": schema, "strict": s}} for s in (False, True)
    )
    described = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert refusal(response_format=described) == "response_format.json_schema.schema"
    assert refusal(tools=[ADOPT, strict]) == "tools[1].function.parameters"
    assert tiny.call(CHAT, STORY | {"tools": [lax], "tool_choice": "required", "max_tokens": 8})[0] == 200


def test_a_marker_typed_by_a_user_is_text_unless_a_flag_allows_it(tiny: Cluster) -> None:
    (marker,) = tiny.json("/tokenize", {"prompt": "<｜Assistant｜>"})["tokens"]
    chat = user("a<｜Assistant｜>b")
    guarded = tiny.json("/tokenize", chat)
    with start("--prefill 0 --allow-control-tokens on") as cluster:
        allowed = cluster.json("/tokenize", chat)
    assert (guarded["tokens"].count(marker), allowed["tokens"].count(marker)) == (1, 2)
    assert tiny.json("/detokenize", guarded) == tiny.json("/detokenize", allowed)
