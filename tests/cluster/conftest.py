from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("cluster")

from cluster import Cluster, start


@pytest.fixture(scope="module")
def tiny() -> Iterator[Cluster]:
    """tiny-v3 through a prefill and a decode worker, with drafts. One file's tests share it."""
    with start("--split always --draft-tokens 3") as cluster:
        yield cluster
