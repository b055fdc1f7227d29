"""Compares the placement policies in `baton sim`, and prints a Markdown table.

policies.py BATON TRACE 'FLAGS'...: one row for each set of flags. TRACE is a file, or a kind from traces.py.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import traces

POLICIES = ("round-robin", "prefix", "cost")


def cell(baton: str, trace: Path, flags: str, policy: str) -> str:
    command = [baton, "sim", "--trace", str(trace), "--placement", policy, "--json", *flags.split()]
    result = json.loads(subprocess.check_output(command))
    pace = f", {1000 * result['tpot_mean_s']:.1f} ms" if result["tpot_mean_s"] else ""
    return f"{result['hit_rate']:.1%}, {result['ttft_mean_s']:.2f} / {result['ttft_p99_s']:.1f} s{pace}"


def main(baton: str, name: str, *settings: str) -> None:
    print(f"| {name} | {' | '.join(POLICIES)} |\n{'| --- ' * (1 + len(POLICIES))}|")
    with tempfile.TemporaryDirectory() as folder:
        trace = traces.write(name, Path(folder, "trace.jsonl")) if name in traces.KINDS else Path(name)
        for flags in settings:
            print(f"| `{flags}` | {' | '.join(cell(baton, trace, flags, policy) for policy in POLICIES)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
