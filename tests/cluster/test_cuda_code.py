"""What the compiler has made of the CUDA backend. It needs no GPU."""

import re
import shutil
import subprocess

import pytest
from cluster import BIN

MODULE = BIN.parent / "lib/baton-cuda.so"
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+) ?([^;]*);")
LEAST_QUERY_STEPS = 24


def written_by(name: str, operands: str) -> set[int]:
    first = re.match(r"(?:P\w, )?R(\d+)\b", operands)
    if not first or name.startswith(("HGMMA", "BAR", "WARPSYNC")):
        return set()
    count = 4 if re.search(r"^LDSM.*\.4|\.128", name) else 2 if re.search(r"^LD.*\.64|\.WIDE|^CS2R", name) else 1
    return set(range(int(first[1]), int(first[1]) + count))


def follow_queries(code: str) -> tuple[set[int], set[int]]:
    """The registers that are loaded once and multiplied by every tile of keys, and those of them that the loop writes."""
    writers, queries, overwritten = {}, set(), set()
    for condition, name, operands in INSTRUCTION.findall(code):
        if name == "EXIT" and not condition and queries:
            break
        operand = name.startswith("HGMMA") and re.match(r"R\d+, R(\d+)", operands)
        if operand and writers[int(operand[1])].startswith("LDSM"):
            queries |= set(range(int(operand[1]), int(operand[1]) + 4))
        written = written_by(name, operands)
        overwritten |= written & queries
        writers |= dict.fromkeys(written, name)
    return queries, overwritten


def test_mla_keeps_its_queries_in_their_registers() -> None:
    """Where wgmma's operands fill the registers, ptxas 13.0 can give one of them to a temporary, and says nothing."""
    if not MODULE.exists() or not shutil.which("cuobjdump"):
        pytest.skip("it needs the CUDA backend and cuobjdump")
    symbols = subprocess.run(["cuobjdump", "-res-usage", MODULE], check=True, capture_output=True, text=True).stdout
    names = ",".join(set(re.findall(r"Function (\w*latent_kernel\w*)", symbols)))
    listing = subprocess.run(["cuobjdump", "-sass", "-fun", names, MODULE], check=True, capture_output=True, text=True)
    kernels = [code for code in listing.stdout.split("Function : ") if "HGMMA" in code]
    if not kernels:
        pytest.skip("the backend was not built for Hopper")
    for code in kernels:
        queries, overwritten = follow_queries(code)
        assert len(queries) >= 4 * LEAST_QUERY_STEPS and not overwritten, code.split()[0]
