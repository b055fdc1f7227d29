"""Runs the `baton` program to its end."""

import subprocess
from pathlib import Path

from cluster import BIN, PATIENCE_S


def baton(*arguments: object, folder: Path = BIN, **how) -> subprocess.CompletedProcess:
    command = [str(word) for word in (folder / "baton", *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **how)
