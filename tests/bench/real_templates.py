"""real_templates.py FOLDER: checks each *.jinja there that writes calls against a running cluster.

A chat with calls and results must render as in transformers. Then the model is made to say the calls as the template
writes them, and they must be parsed back. It needs transformers, and takes a second or two for each template.
Kimi K2.5's template needs that checkpoint's tool_declaration_ts.py beside it.
"""

import json
import runpy
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import product
from os.path import commonprefix
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

sys.path.append(str(Path(__file__).resolve().parents[1] / "cluster"))
from cluster import CHAT
from speakers import BOS, EOS, saying, speaker, text_of, tokens

ARGUMENTS = {"city": 'Zürich, "old" <town>\n\\', "days": 3, "exact": True, "hours": [6, 1.5], "units": {"wind": "m/s"}}
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "hours": "array", "units": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
FUNCTION = {"description": "Looks it up.", "parameters": PARAMETERS | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": {"name": name, **FUNCTION}} for name in ("weather", "tides")]
CALLS = [("weather", ARGUMENTS), ("tides", {"city": "Brest"})]
QUESTION = [{"role": "user", "content": "How is it outside?"}]
VARIABLES = {"bos_token": BOS, "eos_token": EOS}


def render(template, messages, opens_turn):
    variables = VARIABLES | {"add_generation_prompt": opens_turn}
    return render_jinja_template([messages], TOOLS, chat_template=template, **variables)[0][0]


def exchange(calls, tool_format, as_text, content, named):
    """The assistant's calls, and their results."""
    ids = [f"functions.{name}:{i}" if tool_format == "kimi" else f"abcdefgh{i}" for i, (name, _) in enumerate(calls)]
    functions = [{"name": name, "arguments": json.dumps(given) if as_text else given} for name, given in calls]
    listed = [{"id": each, "type": "function", "function": f} for each, f in zip(ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": each, "content": "Sunny"} for each in ids]
    if named:
        results = [result | {"name": name} for result, (name, _) in zip(results, calls, strict=True)]
    return [{"role": "assistant", "content": content, "tool_calls": listed}, *results]


def first_that_renders(template, tool_format):
    for calls, content, as_text, named in product((CALLS, CALLS[:1]), ("", None), (False, True), (False, True)):
        turns = exchange(calls, tool_format, as_text, content, named)
        with suppress(TemplateError, TypeError):
            if calls[-1][1]["city"][0] in render(template, QUESTION + turns[:1], False).split("outside?")[-1]:
                return calls, turns, render(template, QUESTION + turns, True)
    return None


def check(cluster, template, tool_format):
    if not (found := first_that_renders(template, tool_format)):
        return "shows no calls"
    calls, turns, wanted = found
    turns = [{key: value for key, value in turn.items() if key != "name"} for turn in turns]
    status, body = cluster.call("/tokenize", {"messages": QUESTION + turns, "tools": TOOLS, "tool_choice": "none"})
    rendered = text_of(cluster, json.loads(body)["tokens"]) if status == 200 else ""
    listed_by_router = "You can call these tools." in rendered or "The tool returned:" in rendered
    if rendered != wanted and not listed_by_router:
        return "RENDERS DIFFERENTLY" if rendered else "REFUSED"
    if tool_format == "none":
        return "rendered, but its format is unknown"
    prompt, whole = render(template, QUESTION, True), render(template, QUESTION + turns[:1], False)
    ids = tokens(cluster, whole)
    reply = text_of(cluster, ids[len(commonprefix([tokens(cluster, prompt), ids])) :])
    if prompt.rstrip().endswith("<think>") and "</think>" not in reply:
        reply = "</think>" + reply
    message = cluster.json(CHAT, {"messages": QUESTION, "tools": TOOLS, **saying(cluster, reply)})["choices"][0][
        "message"
    ]
    parsed = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls") or []]
    return "parsed" if parsed == calls else "NOT PARSED"


def main():
    outcomes = Counter()
    if (script := Path(sys.argv[1], "tool_declaration_ts.py")).exists():
        write = runpy.run_path(str(script))["encode_tools_to_typescript_style"]
        VARIABLES["tools_ts_str"] = write(json.loads(json.dumps(TOOLS, sort_keys=True)))
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        template = path.read_text()
        if "tool_calls" not in template:
            continue
        with tempfile.TemporaryDirectory() as folder, speaker(Path(folder), template) as cluster:
            formats = cluster.json("/cluster")
            outcome = check(cluster, template, formats["tool_format"])
        outcomes[outcome] += 1
        print(f"{path.stem:60} {formats['tool_format']:14} {formats['reasoning_format']:8} {outcome}", flush=True)
    print(dict(outcomes))
    sys.exit(any(outcome.isupper() for outcome in outcomes))


if __name__ == "__main__":
    main()
