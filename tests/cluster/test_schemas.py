"""Random schemas and patterns, whose instances jsonschema judges, through the grammars that bench_schemas builds."""

import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

from cluster import BIN, Json
from jsonschema import Draft202012Validator as Validator

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, 6, -4, 0.5, 2.25, "", "a", "b", "ab", "ba", "aab"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]


def some_value(rng: random.Random, depth: int = 2) -> Any:
    kind = rng.randrange(5 if depth else 1)
    if kind == 1:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind >= 3:
        return {key: some_value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}
    return rng.choice(SCALARS)


def some_pattern(rng: random.Random, depth: int = 2) -> str:
    def piece() -> str:
        if not depth or rng.random() < 0.5:
            return rng.choice(["a", "b", "[ab]", ".", "a?", "b*", "[^a]+", "^", "$"])
        inner = some_pattern(rng, depth - 1)
        return rng.choice([f"(?={inner})", f"(?!{inner})", f"({inner})", f"({inner})*", f"({inner}){{2,3}}"])

    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def some_schema(rng: random.Random, depth: int = 3) -> Json | bool:
    def inner() -> Json | bool:
        return some_schema(rng, depth - 1)

    makers = {
        "type": lambda: rng.sample(sorted(set(TYPES)), 2) if rng.random() < 0.3 else rng.choice(TYPES),
        "enum": lambda: rng.sample(SCALARS, 4),
        "const": lambda: rng.choice(SCALARS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: some_pattern(rng, 1),
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "dependentRequired": lambda: {rng.choice(KEYS): [rng.choice(KEYS)]},
    }
    for name in ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"):
        makers[name] = lambda: rng.randrange(3)
    makers["minProperties"] = lambda: rng.randrange(3)
    if depth:
        makers |= dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties", "propertyNames"], inner)
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
        makers["properties"] = lambda: {key: inner() for key in KEYS if rng.random() < 0.6}
        makers["patternProperties"] = lambda: {pattern: inner() for pattern in rng.sample(["^a", "b$", "^.$"], 2)}
    names = [*makers, *["oneOf", "not", "properties"] * 3 * bool(depth), "type", "type"]
    return rng.random() < 0.7 if rng.random() < 0.1 else {name: makers[name]() for name in rng.sample(names, 2)}


def judge(folder: Path, cases: list[tuple[Json | bool, list[Any]]]) -> tuple[str, list[int]]:
    """The report, and its figures: see tests/bench/schemas.c."""
    for number, (schema, values) in enumerate(cases):
        validator = Validator(schema)
        tests = [{"data": value, "valid": validator.is_valid(value)} for value in values]
        (folder / str(number)).write_text(json.dumps({"schema": schema, "tests": tests}))
    run = subprocess.run(
        [BIN.parent / "tests/bench_schemas", *folder.iterdir()], check=False, capture_output=True, text=True
    )
    assert run.returncode == 0, [run.stderr, *(line for line in run.stdout.splitlines() if "but accepted" in line)]
    return run.stdout, [int(figure) for figure in re.findall(r"\d+", "".join(run.stdout.splitlines(True)[-2:]))]


def test_no_combination_of_keywords_lets_an_invalid_value_through(tmp_path: Path) -> None:
    rng = random.Random(1)
    cases = [(some_schema(rng), [some_value(rng) for _ in range(60)]) for _ in range(600)]
    _, (n_compiled, _, _, _, n_invalid, n_refused, n_valid, _) = judge(tmp_path, cases)
    assert n_compiled > 400 and n_invalid > 5000 and n_valid - n_refused > 2000


def test_patterns_with_lengths_allow_exactly_what_python_finds(tmp_path: Path) -> None:
    rng = random.Random(2)
    texts = ["".join(rng.choices("aabc", k=rng.randrange(7))) for _ in range(50)]
    lengths = [{}, {"maxLength": 4}, {"minLength": 2, "maxLength": 5}]
    cases = [({"type": "string", "pattern": some_pattern(rng)} | rng.choice(lengths), texts) for _ in range(400)]
    report, (n_compiled, _, _, _, n_invalid, n_refused, n_valid, _) = judge(tmp_path, cases)
    assert n_compiled > 300 and n_refused == 0 and min(n_invalid, n_valid) > 3000, report
