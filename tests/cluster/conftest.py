from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cluster")

import sanitizers
from cluster import Cluster, start


@pytest.fixture(scope="session")
def reports(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return sanitizers.collect_reports(tmp_path_factory.mktemp("sanitizers"))


@pytest.fixture(autouse=True)
def no_report_from_a_test(reports: Path) -> Iterator[None]:
    yield
    sanitizers.fail_on_reports(reports)


@pytest.fixture(autouse=True, scope="module")
def no_report_from_shared_clusters(reports: Path) -> Iterator[None]:
    yield
    sanitizers.fail_on_reports(reports)


@pytest.fixture(scope="module")
def tiny() -> Iterator[Cluster]:
    """tiny-v3 through a prefill and a decode worker, with drafts. One file's tests share it."""
    with start("--split always --draft-tokens 3") as cluster:
        yield cluster
