"""What a router makes of the images in a request, up to the point where it needs a worker."""

import base64
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import CHAT, COMPLETIONS, DATA, Cluster, Json, user
from pictures import MODEL, TALL, WIDE, claiming, data_url, image, lone_router, refusal

CONFIG = json.loads((MODEL / "config.json").read_text())
CASES = [case for case in json.loads((MODEL / "reference.json").read_text())["cases"] if "images" in case]
CUT_SHORT = (DATA / "images/baseline.jpg").read_bytes()[:-100]


@pytest.fixture(scope="module")
def router() -> Iterator[Cluster]:
    with lone_router("--max-images", 12) as launched:
        yield launched


def text(words: str, kind: str = "text") -> Json:
    return {"type": kind, "text": words}


def block(file: bytes) -> Json:
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def input_image(file: bytes) -> Json:
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def rendered(router: Cluster, request: Json) -> str:
    tokens = router.json("/tokenize", request)["tokens"]
    prompt = router.json("/detokenize", {"tokens": tokens})["prompt"]
    return prompt.replace("<|image_pad|>", "#").replace("<|vision_start|>", "[").replace("<|vision_end|>", "]")


def test_prompts_are_those_of_transformers(router: Cluster) -> None:
    def loaded(part: Json) -> Json:
        return image((DATA / "vision/images" / part["file"]).read_bytes()) if "file" in part else part

    assert CASES
    for case in CASES:
        messages = [
            m | {"content": [*map(loaded, m["content"])]} if isinstance(m["content"], list) else m
            for m in case["messages"]
        ]
        assert router.json("/tokenize", {"messages": messages})["tokens"] == case["prompt"]


def test_text_keeps_its_place_among_images(router: Cluster) -> None:
    parts = [
        text("a"),
        text("b"),
        image(WIDE),
        text("<|image_pad|>"),
        {"type": "image_url", "image_url": data_url(TALL)},
    ]
    assert router.json("/tokenize", user(parts))["tokens"].count(CONFIG["image_token_id"]) == 10 + 12
    assert f"user\na\nb[{'#' * 10}]#[{'#' * 12}]<|im_end|>" in rendered(router, user(parts))
    continued = user([image(WIDE), text("It is")], continue_final_message=True, add_generation_prompt=False)
    assert rendered(router, continued).endswith("#]It is")


def test_base64_may_come_in_any_usual_form(router: Cluster) -> None:
    forms = base64.encodebytes(WIDE).replace(b"\n", b"\r\n"), base64.urlsafe_b64encode(WIDE).rstrip(b"=")
    for form in forms:
        error = refusal(router, CHAT, user([image(f"DATA:image/jpeg;charset=utf-8;BASE64,{form.decode()}")]), 503)
        assert error["code"] == "no_worker"


def test_the_three_apis_count_alike_with_images_in_tool_results(router: Cluster) -> None:
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": [text("See"), image(WIDE), text("this")]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [text("Seen"), image(TALL)]},
    ]
    messages = [
        {"role": "user", "content": [text("See"), block(WIDE), text("this")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [text("Seen"), block(TALL)]}],
        },
    ]
    items = [
        {"role": "user", "content": [text("See", "input_text"), input_image(WIDE), text("this", "input_text")]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [text("Seen", "input_text"), input_image(TALL)]},
    ]
    assert f"Seen[{'#' * 12}]" in rendered(router, {"messages": chat})
    count = router.json("/tokenize", {"messages": chat})["count"]
    assert router.json("/v1/messages/count_tokens", {"messages": messages})["input_tokens"] == count
    assert router.json("/v1/responses/input_tokens", {"input": items})["input_tokens"] == count


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (image(CUT_SHORT), "Premature end"),
        (image(b"BM" + WIDE), "it is BMP"),
        (image(claiming(30000, 30000)), "30000 x 30000 pixels"),
        (image("data:image/png;base64,iVBO*"), "not base64, at character 5"),
        (image("data:image/png,iVBO"), "must have the form"),
        (image("https://localhost/a.png"), "no --image-hosts"),
        (image(base64.b64encode(WIDE).decode()), "send the file itself"),
    ],
)
def test_a_bad_image_is_named_and_never_quoted(router: Cluster, part: Json, words: str) -> None:
    error = refusal(router, CHAT, user([image(WIDE), text("and"), part]))
    assert (error["code"], error["param"]) == ("invalid_image", "messages[0].content[2]")
    assert words in error["message"] and "iVBO" not in error["message"] + router.log


def test_each_api_names_an_image_by_its_own_path(router: Cluster) -> None:
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("a"), block(CUT_SHORT)]}
    error = refusal(router, "/v1/messages", user([block(WIDE), result], system="S"))
    assert error["message"].startswith("messages[0].content[1].content[1], an image")
    output = {"type": "function_call_output", "call_id": "c", "output": [input_image(CUT_SHORT)]}
    assert refusal(router, "/v1/responses", {"instructions": "S", "input": [output]})["param"] == "input[0].output[0]"
    stored = user([{"type": "input_image", "file_id": "file-1"}])["messages"]
    assert refusal(router, "/v1/responses", {"input": stored})["param"] == "input[0].content[0].file_id"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, user([image(WIDE)] * 13), "content[12], an image, is refused: a request may have at most 12"),
        (CHAT, user([image(claiming(384, 256))] * 12), "maximum context length"),
        (CHAT, user([{"type": "video_url", "video_url": {"url": ""}}]), '"video_url" is not supported'),
        (COMPLETIONS, {"prompt": "See <|image_pad|>"}, "image placeholder"),
        (COMPLETIONS, {"prompt": [[5], [5, CONFIG["image_token_id"]]]}, "image placeholder"),
        (COMPLETIONS, {"prompt": [5, CONFIG["video_token_id"]]}, "video is not supported"),
    ],
)
def test_other_refusals(router: Cluster, path: str, body: Json, words: str) -> None:
    assert words in refusal(router, path, body)["message"]


def test_images_and_placeholders_must_match(tmp_path: Path) -> None:
    template = tmp_path / "only-the-user.jinja"
    template.write_text(
        "{% for m in messages if m.role == 'user' %}{% for p in m.content %}"
        "{{ '<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
    )
    with lone_router("--chat-template", template, "--allow-control-tokens", "on") as router:
        turns = [{"role": role, "content": [image(WIDE)]} for role in ("user", "assistant", "user")]
        error = refusal(router, CHAT, {"messages": turns})
        assert error["param"] == "messages[1].content[0]" and "shows 2 of the 3" in error["message"]
        assert "image placeholder" in refusal(router, CHAT, user([image(WIDE), text("<|image_pad|>")]))["message"]
        late_system = {"role": "system", "content": "S"}
        assert rendered(router, {"messages": [turns[0], late_system, turns[2]]}) == f"{'#' * 10}S{'#' * 10}"


def test_large_images_are_bounded_together_and_can_be_scaled_down(tmp_path: Path) -> None:
    """With the bounds on pixels of Qwen3-VL's own checkpoints."""
    model = shutil.copytree(MODEL, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    photo = claiming(4032, 3024)

    def count(router: Cluster, *parts: Json) -> int:
        return rendered(router, user([*parts])).count("#")

    with lone_router(model=model) as router:
        assert (count(router, image(photo)), count(router, image(photo, detail="low"))) == (126 * 94, 18 * 13)
        assert count(router, *[image(photo)] * 3) == 3 * 126 * 94
    with lone_router("--image-memory-mib", 64, model=model) as router:
        error = refusal(router, CHAT, user([image(photo)] * 2))
        assert error["param"] == "messages[0].content[1]" and "has room for 21845" in error["message"]
    with lone_router("--max-image-tokens", 2048, model=model) as router:
        assert count(router, *[image(photo)] * 9) == 9 * 52 * 39
