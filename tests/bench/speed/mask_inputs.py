"""A made-up tokenizer for a model that has only a config, and requests that walk random weights through JSON."""

import json
import math
import random
from pathlib import Path

LETTERS, MARKS = "eeettaaooiinnsshrrdlcumwfgypbvk", '""\n\n\\<{}[]():;,.=-_/\'*> '
N_PUNCTUATION, LONGEST_INDENT, TOKENS_PER_STRING = 6000, 80, 8


def made_up_tokens(count: int) -> list[bytes]:
    """Each byte at its own id, then indents, punctuation, CJK and words, in about Qwen's proportions."""
    draw = random.Random(1)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    tokens |= dict.fromkeys(first + b" " * n for first in (b" ", b"\n") for n in range(1, LONGEST_INDENT))
    cjk = [chr(code) for code in range(0x4E00, 0x9FA0)]
    kinds = [(N_PUNCTUATION, MARKS, 2, 5, [""]), (count // 4, cjk, 1, 3, [""]), (count, LETTERS, 2, 11, ["", " "])]
    for total, alphabet, shortest, longest, starts in kinds:
        while len(tokens) < total:
            text = draw.choice(starts) + "".join(draw.choices(alphabet, k=draw.randint(shortest, longest)))
            tokens[text.encode()] = None
    return list(tokens)[:count]


def write_tokenizer(folder: Path, config: dict) -> None:
    printable = [byte for byte in range(256) if 32 < byte < 127 or (byte > 160 and byte != 173)]
    spelling = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    texts = [token.decode("latin-1").translate(spelling) for token in made_up_tokens(config["vocab_size"])]
    end = config["eos_token_id"]
    texts[end] = "<|end|>"
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    plainly = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "added_tokens": [{"id": end, "content": texts[end], "special": True, **plainly}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(texts)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def wandering(vocab: int) -> dict:
    """Random weights draw almost uniformly. These settings make them close a string or a number now and then."""
    return {"temperature": 1, "logit_bias": {ord('"'): math.log(vocab / TOKENS_PER_STRING), ord(","): 2, ord("}"): 2}}


def new_schema(**string_keywords: int) -> dict:
    """Request fields for an array that outlasts any reply, of objects whose keys no other schema has."""
    text = {"type": "string", **string_keywords}
    values = [text, {"type": "integer", "minimum": 0}, {"enum": ["draft", "approved"]}, {"type": "number"}, text]
    properties = {"".join(random.choices(LETTERS, k=8)): value for value in values}
    item = {"type": "object", "properties": properties, "required": list(properties)}
    return {"structured_outputs": {"json": {"type": "array", "items": item, "minItems": 1000}}}
