"""Makes a sanitizer's report fail the test, whichever process it comes from. Failover would hide a worker's."""

import os
import re
from pathlib import Path

import pytest

# What LeakSanitizer's helper writes when its process is killed during the check at exit. It found nothing.
INTERRUPTED_CHECK = re.compile(r"==\d+==(Unable to get registers from thread|Running thread \d+ was not susp).*\n")


def collect_reports(folder: Path) -> Path:
    """Sends the reports of all processes that start from now on to `folder`. A failed CHECK counts as one."""
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        os.environ[name] = f"{os.environ.get(name, '')}:handle_abort=1:log_path={folder}/report"
    os.environ["UBSAN_OPTIONS"] += ":print_stacktrace=1"
    return folder


def fail_on_reports(folder: Path) -> None:
    texts = []
    for report in folder.iterdir():
        texts.append(INTERRUPTED_CHECK.sub("", report.read_text(errors="replace")))
        report.unlink()
    if any(texts):
        pytest.fail("\n".join(texts), pytrace=False)
