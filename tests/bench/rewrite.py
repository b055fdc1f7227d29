"""Times a real model that rewrites a file of 100 lines with one change, with default drafts and without any.

Usage: rewrite.py [MODEL]. BATON_BUILD names the build folder.
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import ROOT, Answer, start, user

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILE, N_LINES = ROOT / "tests/cluster/namespaces.py", 100
CHANGE = "Rename the class Host to Machine"


def rewrite(model: str, flags: str) -> tuple[Answer, float, float]:
    """With the seconds to the first token, and from there to the last."""
    text = "".join(FILE.read_text().splitlines(keepends=True)[:N_LINES])
    request = user(f"```python\n{text}```\n\n{CHANGE}, and reply with the whole file.", stream=True, max_tokens=2000)
    with start(f"--prefill 0 --kv-tokens 8192 {flags}", model=model) as cluster:
        times = [time.perf_counter()]
        answer = cluster.ask(request, lambda _: times.append(time.perf_counter()))
    return answer, times[1] - times[0], times[-1] - times[1]


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else MODEL
    (plain, *plain_s), (drafted, *drafted_s) = rewrite(model, "--draft-tokens 0"), rewrite(model, "")
    assert drafted == plain
    print(f"{len(plain.prompt_ids)} tokens in, and {len(plain.ids)} out in {plain.text.count(os.linesep)} lines")
    for name, (first_s, rest_s) in ("no drafts", plain_s), ("default", drafted_s):
        print(f"{name}: first token {first_s:.1f} s, the rest {rest_s:.1f} s")
    print(f"{drafted.drafts[0]} of {sum(drafted.drafts)} drafts accepted")
    print(f"{plain_s[1] / drafted_s[1]:.2f} times as fast in decode, and {sum(plain_s) / sum(drafted_s):.2f} in all")


if __name__ == "__main__":
    main()
