"""Requests whose fields are each within their limits, and whose cost is a product of two of them."""

import hashlib
import json
import resource
import shutil
from pathlib import Path

from cluster import CHAT, COMPLETIONS, TINY, Cluster, Json, user

DROPPED = "\x7f"
ECHO = {"echo": True, "max_tokens": 1}


def model_that_drops_a_byte(folder: Path) -> Path:
    """tiny-v3 without a token for DROPPED, as in tokenizers whose alphabet is not whole."""
    model = shutil.copytree(TINY, folder / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["unused"] = vocab.pop("\u0121")  # as byte-level BPE spells it
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def dropped_bytes(length: int, **fields: object) -> tuple[str, Json]:
    return COMPLETIONS, {"prompt": "a" + DROPPED * length} | ECHO | fields


def empty_objects(count: int) -> tuple[str, Json]:
    return CHAT, user("Repeat: fox", max_tokens=1, metadata=[{}] * count)


def large_enum(n: int, salt: str = "") -> tuple[str, Json]:
    """Its grammar is close to the limit of 2 MiB."""
    values = [hashlib.sha256(f"{salt}{i}".encode()).hexdigest()[:48] for i in range(10_000)]
    schema = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"enum": values}}}
    return CHAT, user("Repeat: fox", n=n, max_tokens=2, response_format=schema)


def scored_choices(n: int, max_tokens: int) -> tuple[str, Json]:
    return CHAT, user("Repeat: fox", n=n, max_tokens=max_tokens, ignore_eos=True, logprobs=True, top_logprobs=20)


def slow_tools(count: int) -> tuple[str, Json]:
    """Each alone compiles, slowly and to little, and a few together are refused. Equal branches would be merged."""
    levels = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}", "minLength": n} for n in (0, 1)]} for i in range(11)}
    levels["11"] = {"type": "string"}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}
    tools = [{"function": {"name": f"f{i}", "strict": True, "parameters": schema}} for i in range(count)]
    return CHAT, user("Repeat: fox", max_tokens=1, tools=tools)


def streamed_echo(n_tokens: int, n: int = 1) -> tuple[str, Json]:
    return COMPLETIONS, {"prompt": [5] * n_tokens, "n": n, "logprobs": 20, "stream": True} | ECHO | {"max_tokens": 8}


def cap_router(cluster: Cluster, n_bytes: int) -> int:
    """Limits the address space of the router under `baton up`, and returns its process id."""
    children = Path(f"/proc/{cluster.process.pid}/task/{cluster.process.pid}/children").read_text().split()
    (pid,) = (int(child) for child in children if Path(f"/proc/{child}/comm").read_text() == "baton-router\n")
    # A sanitizer reserves terabytes as it starts.
    if status_mib(pid, "VmSize") < n_bytes >> 20:
        resource.prlimit(pid, resource.RLIMIT_AS, (n_bytes, n_bytes))
    return pid


def status_mib(pid: int, name: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0]) >> 10
