"""Which of a sanitizer's files fail a test."""

import pytest
import sanitizers

INTERRUPTED = "==8822==Unable to get registers from thread 8819.\n"
LEAK = "==8819==ERROR: LeakSanitizer: detected memory leaks\n"


@pytest.mark.parametrize("text", ["", INTERRUPTED])
def test_a_process_killed_during_its_leak_check_is_no_finding(tmp_path, text):
    (tmp_path / "report.8822").write_text(text)
    sanitizers.fail_on_reports(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", [LEAK, INTERRUPTED + LEAK, "anything else"])
def test_every_other_report_fails(tmp_path, text):
    (tmp_path / "report.8819").write_text(text)
    with pytest.raises(pytest.fail.Exception):
        sanitizers.fail_on_reports(tmp_path)
